// Copies ./input to ./out, and heeds a failed read only if it has a second argument.
use std::io::{BufRead, BufReader, BufWriter, Write};

fn main() -> std::io::Result<()> {
    let mended = std::env::args().count() > 2;
    let mut out = BufWriter::new(std::fs::File::create("out")?);
    for line in BufReader::new(std::fs::File::open("input")?).lines() /* copier */ {
        match line {
            Ok(line) => writeln!(out, "{}", line)?,
            Err(error) if mended => return Err(error),
            Err(_) => break,
        }
    }
    out.flush()
}
