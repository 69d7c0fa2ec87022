// A program with no C library.
package main

func main() { println("done") }
