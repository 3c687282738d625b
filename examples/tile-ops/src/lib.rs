//! Three operators in kiln's tile language, each one source for every backend. They use only the public API.

#![forbid(unsafe_code)]

pub mod attention;
pub mod matmul;
pub mod norm;

#[cfg(test)]
mod tests {
    use kiln_check::{
        Operator,
        cuda::{Arch, Toolkit, lint},
        offline::Coverage,
    };

    use super::*;

    #[test]
    fn their_cuda_code_does_not_spill_and_multiplies_half_types_on_tensor_cores() {
        let toolkit = match Toolkit::find() {
            Ok(toolkit) => toolkit,
            Err(reason) if std::env::var_os("CI").is_some() => panic!("{reason}"),
            Err(reason) => return kiln_check::say(&format!("skipped: {reason}")),
        };
        let operators = [
            (Operator::of::<matmul::TileMatmul>(), true),
            (Operator::of::<attention::TileAttention>(), true),
            (Operator::of::<norm::TileNorm>(), false),
        ];
        for (operator, multiplies) in operators {
            let (mut halves, mut wgmma) = (0, 0);
            for finding in lint(&operator, Arch::Sm90a, &toolkit, Coverage::Plans, |_| true) {
                let name = format!("{} `{}`", operator.name, finding.variant);
                assert_eq!(finding.faults, [""; 0], "{name}");
                for kernel in &finding.kernels {
                    let (is_half, products) =
                        (kernel.name.contains("f16"), kernel.count("HMMA") + kernel.count("HGMMA"));
                    assert_eq!(
                        (products > 0, kernel.spilled_bytes),
                        (is_half && multiplies, 0),
                        "{name}: {}",
                        kernel.name
                    );
                    (halves, wgmma) = (halves + usize::from(is_half), wgmma + kernel.count("HGMMA"));
                }
            }
            assert_eq!((halves > 0, wgmma > 0), (true, multiplies), "{}", operator.name);
        }
    }
}
