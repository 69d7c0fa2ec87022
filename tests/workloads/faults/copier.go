// Copies ./input to ./out, and heeds a failed read only if it has a second argument.
// `copier sizes` prints what two goroutines read, and `copier run CMD…` runs a command.
package main

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"time"
)

func check(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func sizes(path string, done chan []int) {
	file, err := os.Open(path)
	check(err)
	seen := []int{}
	for len(seen) < 20 {
		size, _ := file.Read(make([]byte, 100))
		seen = append(seen, size)
		time.Sleep(time.Duration(time.Now().UnixNano() % 200000))
	}
	done <- seen
}

func main() {
	switch os.Args[1] {
	case "sizes":
		one, other := make(chan []int), make(chan []int)
		go sizes("input", one)
		go sizes(os.Args[0], other)
		fmt.Println(<-one, <-other)
		return
	case "run":
		command := exec.Command(os.Args[2], os.Args[3:]...)
		command.Stdout, command.Stderr = os.Stdout, os.Stderr
		check(command.Run())
		return
	}
	in, err := os.Open("input")
	check(err)
	file, err := os.Create("out")
	check(err)
	out, lines := bufio.NewWriter(file), bufio.NewScanner(in)
	for lines.Scan() { /* copier */
		fmt.Fprintln(out, lines.Text())
	}
	if len(os.Args) > 2 {
		check(lines.Err())
	}
	check(out.Flush())
}
