package rpc

// ProbeKey is the key that probes read. It need not exist, and the client needs no permission on it.
const ProbeKey = "outrigger-probe"
