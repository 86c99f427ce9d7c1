// A nats-server whose wall clock is off by the seconds in the file that CLOCK_FILE names.
// A missing file means no offset. The monotonic clock is left alone, as when someone sets a machine's time.
package main

import (
	"flag"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats-server/v2/server"
)

func readOffset() {
	text, _ := os.ReadFile(os.Getenv("CLOCK_FILE"))
	seconds, _ := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	time.WallOffset.Store(seconds)
}

func main() {
	readOffset()
	go func() {
		for {
			time.Sleep(20 * time.Millisecond)
			readOffset()
		}
	}()
	flags := flag.NewFlagSet("nats-server", flag.ExitOnError)
	options, err := server.ConfigureOptions(flags, os.Args[1:], server.PrintServerAndExit, flags.Usage, server.PrintTLSHelpAndDie)
	if err != nil {
		server.PrintAndDie(err.Error())
	}
	nats, err := server.NewServer(options)
	if err != nil {
		server.PrintAndDie(err.Error())
	}
	nats.ConfigureLogger()
	if err := server.Run(nats); err != nil {
		server.PrintAndDie(err.Error())
	}
	nats.WaitForShutdown()
}
