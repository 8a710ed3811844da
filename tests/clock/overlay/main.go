// Command overlay prints the argument for go's -overlay flag that makes a build's clock skewable.
package main

import (
	"fmt"
	"log"

	"github.com/outrigger/outrigger/tests/clock"
)

func main() {
	path, err := clock.Overlay()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(path)
}
