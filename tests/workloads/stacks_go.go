// Makes a system call that nothing else makes, below an inlined function and on a goroutine.
package main

import "syscall"

func inlined(depth int) {
	descend(depth)
}

//go:noinline
func descend(depth int) {
	if depth == 0 {
		syscall.Umask(0)
		return
	}
	inlined(depth - 1)
}

func worker(done chan bool) {
	inlined(1)
	done <- true
}

func main() {
	done := make(chan bool)
	go worker(done)
	<-done
}
