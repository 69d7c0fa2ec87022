// Loses one block of 1,001 bytes, and frees all else.
use std::hint::black_box;

#[inline(never)]
fn forget_one() {
    std::mem::forget(black_box(vec![7u8; 1001]));
}

fn main() {
    let worker = std::thread::spawn(|| (0..100).map(|n| n.to_string()).collect::<Vec<_>>());
    println!("{}", worker.join().unwrap().len());
    forget_one();
}
