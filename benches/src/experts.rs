//! The rows of a layer with 64 experts, of which a token chooses 8, beside the limits that it should near.

use std::time::Duration;

use anyhow::{Result, ensure};
use kiln::{
    DType, Session,
    ops::{Experts, Linear, Weight},
    tune::Figures,
};
use kiln_launch::{Case, Cost};

use crate::{
    model::{TOLERANCE, distance},
    peers::NamedCandidate,
    report::{Label, Row},
    timing,
};

const COUNT: usize = 64;
const CHOSEN: usize = 8;
const INPUTS: usize = 2048;
const OUTPUTS: usize = 768;

/// The time for which each round measures the roofline again, since the rate of a shared machine's memory drifts.
const PROBE: Duration = Duration::from_millis(50);

/// The tokens, and the type of the weights.
#[derive(Clone, Copy)]
pub struct Mixture(usize, DType);

impl Mixture {
    /// Those that have a row.
    pub const ALL: [Self; 4] =
        [Self(1, DType::F32), Self(1, DType::BF16), Self(512, DType::F32), Self(512, DType::BF16)];

    /// The label of its row.
    pub fn label(self) -> Label {
        let Self(tokens, weights) = self;
        let problem = format!("tokens={tokens} chosen={CHOSEN} weights={COUNT}x{OUTPUTS}x{INPUTS}:{weights}");
        Label { op: "mixture", problem, dtype: DType::F32 }
    }

    /// Checks and times it. One token takes other experts in each call, so that their weights are in no cache.
    pub fn measure(self, session: &Session) -> Result<Row> {
        let Self(tokens, dtype) = self;
        let case = Case::new().random("x", DType::F32, [tokens * CHOSEN, INPUTS]).random(
            "weights",
            dtype,
            [COUNT, OUTPUTS, INPUTS],
        );
        let inputs = kiln_check::dense_inputs(session.context(), &case, 0)?;
        let (rows, weights) = (&inputs["x"], &inputs["weights"]);
        let (x, experts) = (rows.slice(0, 0..tokens)?.unsqueeze(1)?, Experts::pack(weights)?);
        let layer = |turn: usize| {
            let route = |at: usize| {
                let token = at / CHOSEN;
                ((turn + (token * token * 7 + token * 13) % 101 + at % CHOSEN * (COUNT / CHOSEN)) % COUNT)
                    as i32
            };
            let routes: Vec<_> = (0..tokens * CHOSEN).map(route).collect();
            anyhow::Ok(Linear::experts(&x, &session.tensor(&routes, [tokens, CHOSEN])?, &experts))
        };
        let layers = (0..COUNT / CHOSEN).map(layer).collect::<Result<Vec<_>>>()?;
        let (out, first) = (session.run(&layers[0])?, Weight::pack(&weights.select(0, 0)?)?);
        let alone = session.run(&Linear::new(&rows.slice(0, 0..1)?, &first))?;
        let moved = distance(&alone.to_f64()?, &out.select(0, 0)?.select(0, 0)?.to_f64()?);
        ensure!(moved <= TOLERANCE, "the result is wrong: it is {moved:e} from that of the expert alone");

        let (mut turns, finish) = (layers.iter().cycle(), || Ok(session.sync()?));
        let ours =
            timing::local(|| turns.next().map_or(Ok(()), |layer| Ok(session.run_into(layer, &out)?)), finish);
        let (dense, flat) = (Linear::new(rows, &first), out.reshape([tokens * CHOSEN, OUTPUTS])?);
        let read = (tokens * CHOSEN).min(COUNT) * OUTPUTS * INPUTS * dtype.size();
        let memory =
            |calls: usize| Ok((calls * read) as f64 / Figures::measure(session.context(), PROBE)?.bytes);
        let rival: NamedCandidate = match tokens {
            1 => ("memory", Box::new(memory)),
            _ => ("dense", timing::local(|| Ok(session.run_into(&dense, &flat)?), finish)),
        };
        let cost = Cost { flops: 2 * out.numel() * INPUTS, bytes: read };
        Row::measure(self.label(), session, "default", cost, ours, vec![rival])
    }
}
