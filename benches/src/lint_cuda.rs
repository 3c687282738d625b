//! The offline CUDA check of every operator, as a table.

use std::{fs, path::PathBuf};

use anyhow::{Context, Error, Result, ensure};
use kiln::ops;
use kiln_check::{
    cuda::{Arch, MachineCode, Toolkit, lint},
    offline::{Coverage, Finding},
};

/// The instructions that are counted in the table.
const COUNTED: &[&str] = &[
    "HGMMA",
    "HMMA",
    "IMMA",
    "UTMALDG",
    "UTMASTG",
    "USETMAXREG",
    "LDG.128",
    "STG.128",
    "STS.128",
    "LDGSTS",
    "LDSM",
    "IDP",
];

/// Compiles every CUDA plan for sm_75, sm_80, sm_89, sm_90a and sm_120, with no GPU, and checks the machine code.
#[derive(clap::Args)]
pub struct Options {
    /// Only this operator
    #[arg(long)]
    op: Option<String>,
    /// Only the variants whose name holds this
    #[arg(long, value_name = "TEXT", default_value = "")]
    variant: String,
    /// Compile each variant only once for each architecture
    #[arg(long, conflicts_with = "all_cases")]
    quick: bool,
    /// Compile every fixed case, and so each class of layouts too
    #[arg(long)]
    all_cases: bool,
    /// Write each row's CUDA C++ and SASS into this folder, under its number
    #[arg(long, value_name = "FOLDER")]
    keep: Option<PathBuf>,
}

fn counts(code: &MachineCode) -> String {
    let counts = COUNTED.iter().map(|name| (name, code.count(name))).filter(|(_, count)| *count > 0);
    counts.map(|(name, count)| format!("{count} {name} ")).collect()
}

/// Prints a row for each kernel, and fails if any has a fault.
pub fn run(options: &Options) -> Result<()> {
    let operators: Vec<_> =
        ops::ALL.iter().filter(|op| options.op.as_ref().is_none_or(|name| name == op.name)).collect();
    let toolkit = Toolkit::find().map_err(Error::msg)?;
    let coverage = match options {
        Options { quick: true, .. } => Coverage::Variants,
        Options { all_cases: true, .. } => Coverage::Cases,
        _ => Coverage::Plans,
    };
    let (mut rows, mut faulty) = (0, 0);
    println!("   # arch    operator     variant        regs  shared  stack spills  instructions | case");
    for (operator, arch) in operators.iter().flat_map(|op| Arch::ALL.map(|arch| (op, arch))) {
        let wanted = |variant: &str| variant.contains(&options.variant);
        for Finding { op, variant, case, kernels, faults, .. } in
            lint(operator, arch, &toolkit, coverage, wanted)
        {
            for kernel in kernels {
                rows += 1;
                let of_loop =
                    |body: &MachineCode| format!("[a loop of {}: {}] ", body.size(), counts(body).trim_end());
                let counts = counts(&kernel) + &kernel.main_loops().iter().map(of_loop).collect::<String>();
                println!(
                    "{rows:4} {arch:7} {op:12} {variant:14} {:4} {:7} {:6} {:6}  {counts}| {case}",
                    kernel.registers, kernel.shared_bytes, kernel.stack_bytes, kernel.spilled_bytes
                );
                if let Some(folder) = &options.keep {
                    let write = |kind, text| fs::write(folder.join(format!("{rows}.{kind}")), text);
                    fs::create_dir_all(folder)
                        .and_then(|()| write("cu", kernel.source))
                        .and_then(|()| write("sass", kernel.listing))
                        .with_context(|| format!("cannot write into {}", folder.display()))?;
                }
            }
            faults.iter().for_each(|fault| println!("FAULT {arch} {op} {variant} {case}: {fault}"));
            faulty += usize::from(!faults.is_empty());
        }
    }
    ensure!(faulty == 0, "{faulty} plans have faults");
    ensure!(rows > 0, "no kernel matches --op and --variant");
    println!("{rows} kernels compiled, with no fault");
    Ok(())
}
