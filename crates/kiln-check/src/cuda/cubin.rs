//! The machine code in a cubin, and each kernel's part of a listing of several.

/// The bytes of an instruction, from Volta on.
const INSTRUCTION: usize = 16;

/// The executable sections of a cubin, which is a little-endian, 64-bit ELF file.
pub fn code(file: &[u8]) -> Option<Vec<u8>> {
    const EXECUTABLE: usize = 4;
    let number = |at: usize, bytes: usize| {
        Some(file.get(at..)?.get(..bytes)?.iter().rfold(0, |high, &byte| high << 8 | usize::from(byte)))
    };
    let (table, header_bytes, sections) = (number(0x28, 8)?, number(0x3a, 2)?, number(0x3c, 2)?);
    let mut code = Vec::new();
    for header in (0..sections).map(|section| table + section * header_bytes) {
        if number(header + 0x08, 8)? & EXECUTABLE != 0 {
            code.extend(file.get(number(header + 0x18, 8)?..)?.get(..number(header + 0x20, 8)?)?);
        }
    }
    (!code.is_empty()).then_some(code)
}

/// Cuts the `listing` of `codes`, end to end, into that of each.
pub fn split_listing(listing: &str, codes: &[&[u8]]) -> Result<Vec<String>, String> {
    let lines: Vec<_> = listing.split_inclusive('\n').filter(|line| line.trim().starts_with("/*")).collect();
    let counts = codes.iter().map(|code| code.len() / INSTRUCTION);
    let total: usize = counts.clone().sum();
    if lines.len() != total {
        return Err(format!("nvdisasm listed {} instructions, of {total}", lines.len()));
    }
    let mut lines = lines.into_iter();
    Ok(counts.map(|count| lines.by_ref().take(count).collect()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kernel_gets_its_own_instructions() {
        let listing = "\t.headerflags\n /*0000*/ HMMA ;\n /*0010*/ EXIT ;\n /*0020*/ FFMA ;\n\n";
        let parts = split_listing(listing, &[&[0; 32], &[], &[0; 16]]).unwrap();
        assert_eq!(parts, [" /*0000*/ HMMA ;\n /*0010*/ EXIT ;\n", "", " /*0020*/ FFMA ;\n"]);
        assert_eq!(split_listing(listing, &[&[0; 64]]).unwrap_err(), "nvdisasm listed 3 instructions, of 4");
    }
}
