//! The rows of an image model.

use anyhow::{Result, ensure};
use kiln::{
    DType, Session,
    ops::{Expr, Map},
};
use kiln_launch::Cost;
use kiln_resnet::{DEFAULT_MODEL, Model, Source};
use serde_json::json;

use crate::{
    model::{TOLERANCE, distance},
    peers::{Peers, Task},
    report::{Label, Row},
    timing,
};

/// The number of images in each row.
pub const BATCHES: [usize; 2] = [1, 8];

const SIDE: usize = 224;

/// The operations of ResNet-18's convolutions and head, for one image of that side.
const FLOPS: usize = 2 * 1_814_073_344;

/// The label of a row.
pub fn label(batch: usize) -> Label {
    Label { op: "classify", problem: format!("{DEFAULT_MODEL} images={batch}"), dtype: DType::F32 }
}

/// Checks the model on `batch` images, and then times it.
pub fn measure(session: &Session, batch: usize, peers: &Peers) -> Result<Row> {
    let source = Source::open(DEFAULT_MODEL)?;
    let model = Model::load(session, &source)?;
    let images = session.run(&Map::new(Expr::normal(0)).shape([batch, SIDE, SIDE, 3]))?;
    let (expected, last) = (model.logits(&images)?, batch - 1..batch);
    let moved = distance(
        &expected.slice(0, last.clone())?.to_f64()?,
        &model.logits(&images.slice(0, last)?)?.to_f64()?,
    );
    ensure!(
        moved <= TOLERANCE,
        "the result is wrong: an image's logits move by {moved:e} when it runs alone"
    );

    let (label, inputs) = (label(batch), [("images".to_string(), images.clone())].into());
    let rivals =
        peers.enter(&Task { op: label.op, attrs: json!({ "model": source.folder() }), inputs, expected })?;
    let ours = timing::local(|| model.logits(&images).map(drop), || Ok(session.sync()?));
    Row::measure(
        label,
        session,
        "default",
        Cost { flops: batch * FLOPS, bytes: images.bytes() },
        ours,
        rivals,
    )
}
