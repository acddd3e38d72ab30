// Command print-euid is the setuid program of critest's NoNewPrivs specs.
package main

import (
	"fmt"
	"os"
)

func main() { fmt.Println("Effective uid:", os.Geteuid()) }
