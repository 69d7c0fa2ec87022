// Every call into libc comes from the standard library, on behalf of one of two functions.

fn make_lists() {
    for round in 0..100 {
        let mut list = Vec::new();
        list.push(round);
    }
}

fn say_hello() {
    for _ in 0..3 {
        println!("hello");
    }
}

fn main() {
    make_lists();
    say_hello();
}
