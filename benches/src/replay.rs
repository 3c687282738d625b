//! Runs case files, and writes what became of each.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use kiln::{Error, Session, Tensor, ops};

use crate::case_file::{self, CaseFile};

/// What became of a case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It ran.
    Ran,
    /// kiln refused it, or failed.
    Refused,
    /// The device lacks one of its types, or the variant cannot take it.
    Unsupported,
}

impl Outcome {
    /// Every outcome.
    pub const ALL: [Self; 3] = [Self::Ran, Self::Refused, Self::Unsupported];

    fn extension(self) -> &'static str {
        match self {
            Self::Ran => "safetensors",
            Self::Refused => "error",
            Self::Unsupported => "unsupported",
        }
    }
}

/// Runs every case file in the folder `cases`, and writes one file for each into `results`.
pub fn replay(
    session: &Session,
    variant: Option<&str>,
    cases: &Path,
    results: &Path,
) -> Result<Vec<Outcome>> {
    if let Some(variant) = variant {
        let mut known: Vec<_> = ops::ALL.iter().flat_map(|op| op.variants).copied().collect();
        known.sort_unstable();
        known.dedup();
        ensure!(
            known.contains(&variant),
            "no operator has a variant `{variant}`; choose from {}",
            known.join(", ")
        );
    }
    let files = list(cases).with_context(|| format!("cannot list the folder {}", cases.display()))?;
    ensure!(!files.is_empty(), "{} holds no .safetensors file", cases.display());
    fs::create_dir_all(results).with_context(|| format!("cannot make the folder {}", results.display()))?;
    ensure!(
        cases.canonicalize()? != results.canonicalize()?,
        "the results would overwrite the cases; name another folder"
    );
    files.iter().map(|file| answer(session, variant, file, results)).collect()
}

fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|path| {
        path.is_file() && path.extension().is_some_and(|extension| extension == "safetensors")
    });
    files.sort();
    Ok(files)
}

fn answer(session: &Session, variant: Option<&str>, file: &Path, results: &Path) -> Result<Outcome> {
    let path = |outcome: Outcome| {
        results.join(file.file_name().unwrap_or_default()).with_extension(outcome.extension())
    };
    // An earlier run's answer must not stand beside this one's.
    for stale in Outcome::ALL.map(path).iter().filter(|stale| stale.exists()) {
        fs::remove_file(stale).with_context(|| format!("cannot replace {}", stale.display()))?;
    }
    let ran = run(session, variant, file).and_then(|results| {
        case_file::write(&path(Outcome::Ran), results.iter().map(|(name, result)| (*name, result)), &[])
    });
    let Err(error) = ran else { return Ok(Outcome::Ran) };
    let lacking = matches!(
        error.downcast_ref(),
        Some(Error::UnknownDType { .. } | Error::UnsupportedDType { .. } | Error::UnsupportedVariant { .. })
    );
    let outcome = if lacking { Outcome::Unsupported } else { Outcome::Refused };
    let path = path(outcome);
    // A driver gives only a code.
    let cause = kiln_check::simulator::activity().fault.map_or(String::new(), |fault| format!("{fault}\n"));
    fs::write(&path, format!("{error:#}\n{cause}"))
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(outcome)
}

fn run(session: &Session, variant: Option<&str>, file: &Path) -> Result<Vec<(&'static str, Tensor)>> {
    let CaseFile { op, mut attrs, inputs, out } = CaseFile::read(file, session)?;
    let operator = ops::find(&op, &mut attrs)?;
    let view = out.as_ref().map(|out| &out.view);
    let results = operator.call(inputs, attrs)?.run(session.context(), view.as_slice(), variant)?;
    let mut results: Vec<_> = results.iter().map(|(name, result)| (name, result.clone())).collect();
    if let Some(out) = out {
        results[0].1 = out.storage;
    }
    Ok(results)
}
