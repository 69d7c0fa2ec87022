#[test]
fn name_length() {
    for _ in 0..3 {
        let copy = String::from("world"); // the culprit
        assert_eq!(copy.len(), 5);
        if std::env::var_os("BUGGY").is_some() {
            std::mem::forget(copy);
        }
    }
}
