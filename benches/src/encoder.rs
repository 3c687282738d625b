//! The rows of a sentence encoder that has been running for a while.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use kiln::{DType, Session, ops::Concat};
use kiln_encoder::{Config, DEFAULT_MODEL, Model, Source};
use kiln_launch::Cost;
use serde_json::{Value, json};

use crate::{
    model::{TOLERANCE, distance},
    peers::{Peers, Task},
    report::{Label, Row},
    timing,
};

/// The same weights as an ONNX graph, for the peers that take one.
const ONNX_MODEL: [&str; 2] = ["Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"];

/// The operations of the linear layers for one token, and of attention for one pair of tokens.
const TOKEN_FLOPS: usize = 6 * 2 * 12 * 384 * 384;
const PAIR_FLOPS: usize = 6 * 4 * 384;

/// The tokens of the texts of one batch.
pub type Request = Vec<Vec<u32>>;

/// What the encoder is asked for.
#[derive(Clone, Copy)]
pub enum Load {
    /// One request: so many texts, of up to so many tokens.
    One(usize, usize),
    /// Forty, one after another, with 1 to 32 texts of up to 8 to 256 tokens. No two have the same shape.
    Service,
    /// The same, with no padding in kiln. The others are padded, as they are for every peer.
    Packed,
}

impl Load {
    /// Those that have a row.
    pub const ALL: [Self; 5] =
        [Self::One(1, 16), Self::One(8, 64), Self::One(32, 256), Self::Service, Self::Packed];

    /// The label of its row.
    pub fn label(self) -> Label {
        label(&match self {
            Self::One(texts, tokens) => format!("texts={texts} tokens={tokens}"),
            Self::Service => "requests=40".into(),
            Self::Packed => "requests=40 packed".into(),
        })
    }

    /// Its requests. The first text of each is the longest, and the others are up to half padding.
    pub fn requests(self) -> Vec<Request> {
        let shapes = match self {
            Self::One(texts, tokens) => vec![(texts, tokens)],
            Self::Service | Self::Packed => {
                let (texts, tokens) = ([4, 1, 32, 2, 16, 1, 8, 3], [40.0, 8.0, 128.0, 19.0, 256.0]);
                let shrink = |at: usize| {
                    if at % 5 == 1 { 1.0 + 0.125 * (at / 5) as f64 } else { 1.0 - 0.03 * (at / 5) as f64 }
                };
                (0..40).map(|at| (texts[at % 8], (tokens[at % 5] * shrink(at)) as usize)).collect()
            }
        };
        let text = |number: usize, tokens: usize| {
            let words = (2..tokens - number * 37 % (tokens / 2))
                .map(|at| (2000 + (number * 7919 + at * 104_729) % 20_000) as u32);
            [101].into_iter().chain(words).chain([102]).collect()
        };
        shapes
            .into_iter()
            .map(|(texts, tokens)| (0..texts).map(|number| text(number, tokens)).collect())
            .collect()
    }

    /// Checks the model on its requests, and then times it. Each result is read before the next request.
    pub fn measure(self, session: &Session, peers: &Peers) -> Result<Row> {
        let is_packed = matches!(self, Self::Packed);
        let (model, requests) = (load(session)?.padded(!is_packed), self.requests());
        let results = requests.iter().map(|request| model.embed(request)).collect::<Result<Vec<_>>>()?;
        let last = requests[0].len() - 1;
        let alone = model.embed(&requests[0][last..])?.to_f64()?;
        let moved = distance(&alone, &results[0].slice(0, last..last + 1)?.to_f64()?);
        ensure!(
            moved <= TOLERANCE,
            "the result is wrong: a text's embedding moves by {moved:e} when it runs alone"
        );

        let (label, expected) = (self.label(), session.run(&Concat::new(results.iter().take(2), 0))?);
        let rivals = match peers.is_empty() {
            true => Vec::new(),
            false => peers.enter(&Task {
                op: label.op,
                attrs: attrs(&requests)?,
                inputs: BTreeMap::new(),
                expected,
            })?,
        };
        let serve =
            || requests.iter().try_for_each(|request| Ok(model.embed(request)?.to_vec::<f32>().map(drop)?));
        let flops = |request: &Request| {
            let rows = |text: &[u32]| if is_packed { text.len() } else { request[0].len() };
            request.iter().map(|text| rows(text) * (TOKEN_FLOPS + text.len() * PAIR_FLOPS)).sum::<usize>()
        };
        let cost = Cost { flops: requests.iter().map(flops).sum(), bytes: requests.len() * 2 * TOKEN_FLOPS };
        Row::measure(label, session, "default", cost, timing::local(serve, || Ok(())), rivals)
    }
}

/// The label of any of the encoder's rows.
pub fn label(problem: &str) -> Label {
    let name = DEFAULT_MODEL.rsplit('/').next().unwrap_or_default();
    Label { op: "encoder", problem: format!("{name} {problem}"), dtype: DType::F32 }
}

/// The model.
pub fn load(session: &Session) -> Result<Model> {
    let source = Source::open(DEFAULT_MODEL)?;
    Model::load(session, &source, Config::read(&source)?)
}

/// What peers need to serve `requests`.
pub fn attrs(requests: &[Request]) -> Result<Value> {
    let [name, file] = ONNX_MODEL;
    let graphs = Source::open(name)?;
    let onnx = graphs.find(file)?.with_context(|| graphs.lacks(file))?;
    Ok(json!({ "onnx": onnx, "requests": requests }))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_service_has_forty_shapes_that_span_the_stated_ranges() {
        let requests = Load::Service.requests();
        let shapes: BTreeSet<_> = requests.iter().map(|request| (request.len(), request[0].len())).collect();
        let (texts, tokens): (BTreeSet<_>, BTreeSet<_>) = shapes.iter().copied().unzip();
        let ends = |all: &BTreeSet<usize>| [all.first(), all.last()].map(|end| *end.unwrap());
        assert_eq!((shapes.len(), ends(&texts), ends(&tokens)), (40, [1, 32], [8, 256]));
        assert!(requests.iter().all(|request| request.iter().all(|text| text.len() <= request[0].len())));
    }
}
