use std::io::Write;

use flate2::{Compression, write::GzEncoder};

use super::*;

const PLAIN: &str = "%%MatrixMarket matrix coordinate real general\n2 3 3\n1 1 1.5\n2 3 -200\n1 1 1e-103\n";

/// The matrix of a file with this end of a banner, row by row.
fn dense(kind: &str, body: &str) -> Vec<f64> {
    let Triplets { shape, entries } =
        read(format!("%%MatrixMarket matrix {kind}\n{body}").as_bytes()).unwrap().matrix;
    let mut all = vec![0.0; shape[0] * shape[1]];
    entries.into_iter().for_each(|(row, col, value)| all[row as usize * shape[1] + col as usize] += value);
    all
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_spelling_gives_the_same_matrix() {
    let want = Triplets { shape: [2, 3], entries: vec![(0, 0, 1.5), (1, 2, -200.0), (0, 0, 1e-103)] };
    let texts = [
        PLAIN.to_string(),
        PLAIN.to_uppercase(),
        PLAIN.trim_end().to_string(),
        PLAIN[1..].to_string(),
        PLAIN.replace('\n', "\r"),
        PLAIN.replace("2 3 ", "2.0 3.000000e+00 "),
        format!("\u{feff}{}", PLAIN.replace('\n', "\r\n")),
        format!("\n{}", PLAIN.replace(' ', "\t ").replace('\n', " \n\n % é\n  ")),
        PLAIN.replace("1.5", "+.15D+01 % a remark").replace("-200", "-2.d2").replace("1e-103", "1.0-103"),
    ];
    let latin = PLAIN
        .replace("\n2 3 3", "\n%?\n2 3 3")
        .bytes()
        .map(|byte| if byte == b'?' { 0xe9 } else { byte })
        .collect();
    let others = [latin, gzip(PLAIN), [gzip(&PLAIN[..50]), gzip(&PLAIN[50..])].concat()];
    for file in texts.map(String::into_bytes).into_iter().chain(others) {
        assert_eq!(read(&file[..]).unwrap().matrix, want, "{}", String::from_utf8_lossy(&file));
    }
}

#[test]
fn triangles_are_mirrored_and_arrays_run_down_columns() {
    assert_eq!(dense("coordinate integer symmetric", "2 2 2\n1 1 3\n2 1 4"), [3.0, 4.0, 4.0, 0.0]);
    assert_eq!(dense("coordinate pattern symmetric", "2 2 1\n1 2"), [0.0, 1.0, 1.0, 0.0]);
    assert_eq!(dense("coordinate real skew-symmetric", "2 2 1\n2 1 4"), [0.0, -4.0, 4.0, 0.0]);
    assert_eq!(dense("coordinate real general", "0 5 0"), [0.0; 0]);
    assert_eq!(dense("array real general", "2 3\n1\n2\n0\n4\n5\n6"), [1.0, 0.0, 5.0, 2.0, 4.0, 6.0]);
    assert_eq!(dense("array integer symmetric", "2 2\n1\n2\n3"), [1.0, 2.0, 2.0, 3.0]);
    assert_eq!(
        dense("array real skew-symmetric", "3 3\n1\n2\n3"),
        [0.0, -1.0, -2.0, 1.0, 0.0, -3.0, 2.0, 3.0, 0.0]
    );
}

#[test]
fn unsigned_integers_are_read_up_to_64_bits() {
    let most = format!("1 2 2\n1 1 7\n1 2 {}", u64::MAX);
    assert_eq!(dense("coordinate unsigned-integer general", &most), [7.0, 2f64.powi(64)]);
    assert_eq!(dense("array unsigned-integer symmetric", "2 2\n1\n2\n3"), [1.0, 2.0, 2.0, 3.0]);
}

#[test]
fn an_error_gives_the_line_and_the_cause() {
    let with = |old: &str, new: &str| PLAIN.replace(old, new).into_bytes();
    let square = |symmetry: &str, body: &str| {
        format!("%%MatrixMarket matrix coordinate real {symmetry}\n2 2 2\n{body}").into_bytes()
    };
    let banner = |rest: &str| format!("%%MatrixMarket matrix {rest}").into_bytes();
    let files = [
        (Vec::new(), "line 1: the file is empty"),
        (b"1,2,3\n".to_vec(), "line 1: expected a banner"),
        (
            PLAIN.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            "line 1: the file is binary, or in UTF-16",
        ),
        (with("\n2 3 -", "\r\n\r\r\n2 4 -"), "line 6: the column is `4`"),
        (with("1 1 1.5", "1.5 1 1.5"), "line 3: the row is `1.5`"),
        (with("2 3 3\n1", "999999 3 3\n1.2346e+05"), "line 3: the row is `1.2346e+05`"),
        (banner("array unsigned-integer general\n1 1\n-1"), "line 3: `-1` is no unsigned integer"),
        (banner("array unsigned-integer skew-symmetric\n2 2\n255"), "line 1: an unsigned matrix cannot be"),
        (with("real", "complex"), "line 1: the field is `complex`"),
        (with("coordinate real", "array pattern"), "line 1: the field is `pattern`"),
        (with("general", "symmetric"), "line 2: the matrix is 2 by 3"),
        (with("2 3 3", "2 3"), "line 2: expected the numbers of rows, columns and entries"),
        (with("2 3 3", "2 3 99999999999999999999"), "line 2: the number of entries"),
        (
            with("2 3 3", "1000000000 1000000000 1000000000"),
            "line 5: the file ends after 3 of its 1000000000",
        ),
        (
            b"%%MatrixMarket matrix array real general\n999999999 999999999\n1\n".to_vec(),
            "line 3: the file ends after 1 of",
        ),
        (with("2 3 3", "2 3 2"), "line 5: there are more than the 2 entries"),
        (with("1 1 1.5", "0 1 1.5"), "line 3: the row is `0`, but must be from 1 to 2"),
        (with("2 3 -", "2 4 -"), "line 4: the column is `4`"),
        (with("1.5", "1,5"), "line 3: `1,5` is no number"),
        (with("1.5", "1-5"), "line 3: `1-5` is no number"),
        (with("1.5", "1.5 0.0"), "line 3: expected a row, a column and a value"),
        (with("1.5", "1e999"), "line 3: `1e999` is too large"),
        (with("real", "integer"), "line 3: `1.5` is no integer"),
        (with("1.5", &"1".repeat(2 << 20)), "line 3: the line is past the limit"),
        (square("symmetric", "2 1 1\n1 2 1"), "line 4: there are entries on both sides"),
        (square("skew-symmetric", "2 1 1\n2 2 1"), "line 4: a skew-symmetric matrix has a zero diagonal"),
    ];
    for (file, want) in files {
        let error = read(&file[..]).unwrap_err().to_string();
        assert!(error.starts_with(want), "{error}");
    }
}

#[test]
fn a_cut_or_damaged_archive_is_refused() {
    let mut whole = gzip(PLAIN);
    assert!((0..whole.len()).all(|len| read(&whole[..len]).is_err()));
    let checksum = whole.len() - 8;
    whole[checksum] ^= 1;
    assert!(read(&whole[..]).unwrap_err().reason.contains("checksum"));
}
