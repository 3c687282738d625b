//! Solves a sparse linear system.

mod memory;
mod options;
mod problem;

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
    process::ExitCode,
    time::Instant,
};

use anyhow::{Context, Result, bail};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use kiln::{
    DType, Session, Tensor,
    ops::Map,
    sparse::{self, Breakdown, Csr, Solution, SolveError, Solver, market::Symmetry},
};
use options::{Float, Method, Options, Preconditioner, name};
use serde_json::json;

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let is_exhaustion = |cause: &(dyn std::error::Error + 'static)| {
                let inner = cause.downcast_ref().and_then(|error| {
                    if let SolveError::Other(inner) = error { Some(&**inner) } else { None }
                });
                matches!(inner.or(cause.downcast_ref()), Some(kiln::Error::OutOfMemory { .. }))
            };
            memory::require(!error.chain().any(is_exhaustion));
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    let session = Session::named(&options.backend)?;
    let dtype = if let Float::F64 = options.dtype { DType::F64 } else { DType::F32 };
    session.device().storage_type(dtype).context("try --dtype f32")?;
    let (triplets, symmetry) = match &options.file {
        Some(path) => problem::read(path, options.dtype)?,
        None => {
            memory::on_exhaustion("out of memory; try a smaller --side".into());
            problem::poisson(options.side)
        }
    };
    let a = { triplets }.upload(&session, dtype)?.to_csr()?;
    let ([rows, _], entries) = (a.shape(), a.pattern().entries());
    let b = session.run(&Map::new(1).shape([rows]).dtype(dtype))?;

    let mut method =
        options.method.unwrap_or(if symmetry == Symmetry::Symmetric { Method::Cg } else { Method::Bicgstab });
    let (mut preconditioner, start) =
        (options.preconditioner.unwrap_or(Preconditioner::Jacobi), Instant::now());
    let Solution { x, iterations, residual, .. } = loop {
        match solve(options, &a, &b, method, preconditioner) {
            Ok(solution) => break solution,
            Err(SolveError::ZeroPivot { row }) if options.preconditioner.is_none() => {
                eprintln!("note: the diagonal is zero in row {}, so there is no preconditioner", row + 1);
                preconditioner = Preconditioner::None;
            }
            Err(SolveError::Breakdown { cause: Breakdown::Indefinite, .. }) if options.method.is_none() => {
                eprintln!("note: the matrix is not positive definite, so the method is bicgstab");
                method = Method::Bicgstab;
            }
            // A file counts its rows from 1.
            Err(SolveError::ZeroPivot { row }) => {
                bail!("zero pivot in row {} of the diagonal; try another --preconditioner", row + 1)
            }
            Err(error @ SolveError::NotConverged { stalled, .. }) => {
                bail!(
                    "{error}; try {}",
                    if stalled {
                        "a larger --tolerance"
                    } else {
                        "another --preconditioner, or more --max-iterations"
                    }
                )
            }
            Err(error @ SolveError::Breakdown { cause: Breakdown::NotFinite | Breakdown::Underflow, .. })
                if a.values().dtype() == DType::F32 =>
            {
                bail!("{error}; try --dtype f64")
            }
            Err(error) => return Err(error.into()),
        }
    };
    let (seconds, x) = (start.elapsed().as_secs_f64(), x.to_f64()?);
    let (norm, method, preconditioner) =
        (x.iter().fold(0.0, |norm, value| value.hypot(norm)), name(method), name(preconditioner));
    let text = match options.json {
        true => json!({
            "backend": session.backend(), "dtype": dtype, "method": method, "preconditioner": preconditioner, "rows": rows,
            "entries": entries, "iterations": iterations, "residual": residual, "solution_norm": norm, "seconds": seconds,
        })
        .to_string(),
        false => format!(
            "{rows} rows, {entries} entries, in {dtype} on {}\n\
             {method} with preconditioner {preconditioner}: {iterations} iterations in {seconds:.2} s\n\
             |b - A x| / |b| = {residual:.2e}\n|x| = {norm:.8e}",
            session.backend()
        ),
    };
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => return Err(error.into()),
        _ => {}
    }
    options
        .out
        .iter()
        .try_for_each(|path| write(path, &x).with_context(|| format!("cannot write {}", path.display())))
}

fn solve(
    options: &Options,
    a: &Csr,
    b: &Tensor,
    method: Method,
    preconditioner: Preconditioner,
) -> Result<Solution, SolveError> {
    let method = if method == Method::Cg { sparse::Method::Cg } else { sparse::Method::Bicgstab };
    let preconditioner = match preconditioner {
        Preconditioner::None => sparse::Preconditioner::None,
        Preconditioner::Jacobi => sparse::Preconditioner::Jacobi,
        Preconditioner::Ilu0 => sparse::Preconditioner::Ilu0,
    };
    let solver = Solver::new(a, method, preconditioner)?.max_iterations(options.max_iterations);
    let solver = options.tolerance.into_iter().fold(solver, Solver::tolerance);
    let style = ProgressStyle::with_template("{spinner} {elapsed:>4}  {msg}");
    let bar =
        ProgressBar::new_spinner().with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
    bar.set_message("compiling");
    let outcome = solver.solve_from(b, None, |iteration, residual| {
        bar.set_message(format!("iteration {iteration}: residual {residual:.2e}"));
        bar.tick();
    });
    bar.finish_and_clear();
    outcome
}

fn write(path: &Path, x: &[f64]) -> io::Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    writeln!(file, "%%MatrixMarket matrix array real general\n{} 1", x.len())?;
    x.iter().try_for_each(|value| writeln!(file, "{value:e}"))?;
    file.flush()
}
