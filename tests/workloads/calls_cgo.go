// Goroutines that grow their stacks, around calls into C.
package main

// #include <string.h>
// static size_t span(void) { const char *volatile text = "some text"; return strcspn(text, "xy"); }
import "C"
import "sync"

func descend(depth int) int {
	if depth == 0 {
		return int(C.span())
	}
	return descend(depth-1) + 1
}

func main() {
	var group sync.WaitGroup
	for worker := 0; worker < 8; worker++ {
		group.Add(1)
		go func() {
			defer group.Done()
			for round := 0; round < 100; round++ {
				if descend(round*50) != round*50+7 {
					panic("wrong")
				}
			}
		}()
	}
	group.Wait()
}
