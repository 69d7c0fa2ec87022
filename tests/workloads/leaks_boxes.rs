// Loses one block of 1,001 bytes, and frees all else.

// Debian 12's rustc lacks std::hint::black_box.
fn black_box<T>(value: T) -> T {
    let copy = unsafe { std::ptr::read_volatile(&value) };
    std::mem::forget(value);
    copy
}

#[inline(never)]
fn forget_one() {
    std::mem::forget(black_box(vec![7u8; 1001]));
}

fn main() {
    let worker = std::thread::spawn(|| (0..100).map(|n| n.to_string()).collect::<Vec<_>>());
    println!("{}", worker.join().unwrap().len());
    forget_one();
}
