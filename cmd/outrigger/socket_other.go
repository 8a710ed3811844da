//go:build !unix

package main

import "net"

// listenPrivately cannot keep other users off a socket here.
func listenPrivately(string) (net.Listener, error) { return nil, errLendsCertificate }
