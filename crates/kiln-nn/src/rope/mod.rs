//! Rotary position embedding.

mod backward;
mod kernel;

pub use backward::RopeBackward;
use kernel::rope_kernel;
use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, Draw, Fill, Listed, Op, OpLaunch, Output, Plan, Result, Tensor,
    launch,
};
use kiln_tile::{
    elementwise::{copy, row_count},
    indices::check_indices,
    spread::Spread,
};

use crate::named;

/// Which features [`Rope`] rotates together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pairing {
    /// Feature `i` with feature `i + pairs`, as in Hugging Face's Llama.
    #[default]
    Halves,
    /// Feature `2i` with feature `2i + 1`, as in GPT-J.
    Interleaved,
}

/// Rotates each pair of features of `x` by the angle of its position.
///
/// `x` is [batch, heads, length, dim]. `cos` and `sin` are [position, pair], of any one float type.
/// `positions` is i32 or i64, and broadcasts to [batch, length]. Features past the tables' pairs pass
/// through. It is computed in `f32` and rounded once. A position outside the tables touches no other
/// memory, and is an error when the result is read.
#[derive(Clone, Debug)]
pub struct Rope {
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Option<Tensor>,
    pairing: Pairing,
    turned_heads: Option<usize>,
    cache: Option<Tensor>,
    slots: Option<Tensor>,
    /// What the sines are multiplied by: -1 rotates back.
    direction: f32,
}

impl Rope {
    /// `x`, rotated by the rows `positions` of the tables.
    pub fn new(x: &Tensor, cos: &Tensor, sin: &Tensor, positions: &Tensor) -> Self {
        Self { positions: Some(positions.clone()), ..Self::in_order(x, cos, sin) }
    }

    /// `x`, with token `i` rotated by row `i` of the tables. Slice them to start at a later position.
    pub fn in_order(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Self {
        let [x, cos, sin] = [x, cos, sin].map(Tensor::clone);
        Self {
            x,
            cos,
            sin,
            positions: None,
            pairing: Pairing::Halves,
            turned_heads: None,
            cache: None,
            slots: None,
            direction: 1.0,
        }
    }

    /// Chooses which features rotate together.
    pub fn pairing(self, pairing: Pairing) -> Self {
        Self { pairing, ..self }
    }

    /// Rotates only the first `count` heads, and passes the others through: keys and values can then go
    /// into a cache together.
    pub fn turned_heads(self, count: usize) -> Self {
        Self { turned_heads: Some(count), ..self }
    }

    /// Makes the result `cache`, with each token's features put in the row of its position. `cache` is
    /// [batch, heads, capacity, dim]; run into `cache` itself, only those rows are touched. The tables
    /// must rotate every feature, and the positions of a sequence must differ.
    pub fn cache(self, cache: &Tensor) -> Self {
        Self { cache: Some(cache.clone()), ..self }
    }

    /// Puts each token in the row `slots` of the [`cache`](Self::cache), in place of that of its position: so a pool
    /// of pages is written. `slots` is like `positions`, and those of a sequence must differ.
    pub fn slots(self, slots: &Tensor) -> Self {
        Self { slots: Some(slots.clone()), ..self }
    }

    /// The distance between neighbouring pairs, and between the two features of one.
    fn distances(&self, pairs: usize) -> (usize, usize) {
        match self.pairing {
            Pairing::Halves => (1, pairs),
            Pairing::Interleaved => (2, 1),
        }
    }

    /// The view of the first feature of each pair, and the distance in memory to the second.
    fn firsts(&self, tensor: &Tensor, pairs: usize) -> Result<(Tensor, usize)> {
        let (step, partner) = self.distances(pairs);
        let layout = tensor.layout();
        let (mut shape, mut strides) = (layout.shape().to_vec(), layout.strides().to_vec());
        let feature = strides[3];
        (shape[3], strides[3]) = (pairs, step * feature);
        Ok((tensor.as_strided(shape, strides, layout.offset())?, partner * feature))
    }
}

/// A checked [`Rope`].
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    output: Output,
    dims: [usize; 4],
    pairs: usize,
    /// The pairing, the heads that turn, and the direction.
    options: (Pairing, usize, f32),
}

impl Op for Rope {
    const NAME: &str = "rope";
    const IN_PLACE: &[&str] = &["cache"];
    const ERROR_FLOOR: f64 = 0.1;
    const FULLY_DESCRIBED: bool = true;
    type Problem = Problem;
    type Variant = Spread;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        named(
            [("x", &self.x), ("cos", &self.cos), ("sin", &self.sin)],
            [("positions", &self.positions), ("cache", &self.cache), ("slots", &self.slots)],
        )
    }

    fn problem(&self) -> Result<Problem> {
        let check = Check(Self::NAME);
        check.float("x", &self.x)?;
        check.float("cos", &self.cos)?;
        check.dtype("sin", &self.sin, &[self.cos.dtype()])?;
        let dims @ [batch, heads, length, dim] =
            check.dims("x", &self.x, ["batch", "heads", "length", "dim"])?;
        let [rows, pairs] = check.dims("cos", &self.cos, ["position", "pair"])?;
        check.has_shape("sin", &self.sin, self.cos.shape())?;
        match &self.positions {
            Some(positions) => {
                check.index("positions", positions)?;
                check.broadcast("positions", positions, &[batch, length])?;
            }
            None => check.shape(length <= rows, || {
                format!("`x` has {length} tokens, but the tables only {rows} positions")
            })?,
        }
        check.shape(2 * pairs <= dim, || {
            format!("the tables have {pairs} pairs, but `x` has only {dim} features")
        })?;
        let rotated = self.turned_heads.unwrap_or(heads);
        check.shape(rotated <= heads, || format!("{rotated} heads are to turn, but `x` has only {heads}"))?;
        if let (Some(slots), Some(positions)) = (&self.slots, &self.positions) {
            check.dtype("slots", slots, &[positions.dtype()])?;
            check.broadcast("slots", slots, &[batch, length])?;
        }
        check.argument(self.slots.is_none() || self.cache.is_some(), || "`slots` need a `cache`".into())?;
        if let Some(cache) = &self.cache {
            check.argument(self.positions.is_some(), || "a `cache` needs `positions`".into())?;
            check.dtype("cache", cache, &[self.x.dtype()])?;
            let [_, _, capacity, _] = check.dims("cache", cache, ["batch", "heads", "capacity", "dim"])?;
            check.has_shape("cache", cache, &[batch, heads, capacity, dim])?;
            check.shape(length <= capacity, || {
                format!("`x` has {length} tokens, but `cache` holds {capacity}")
            })?;
            check.shape(2 * pairs == dim, || {
                format!("with a `cache`, the tables' {pairs} pairs must cover all {dim} features")
            })?;
        }
        Ok(Problem {
            output: Output::like(self.cache.as_ref().unwrap_or(&self.x)),
            dims,
            pairs,
            options: (self.pairing, rotated, self.direction),
        })
    }

    fn output(problem: &Problem) -> Output {
        problem.output.clone()
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Spread>> {
        Spread::plans(problem.dims.iter().product(), device)
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        problem: &Problem,
        spread: &Spread,
        out: &Tensor,
    ) -> Result<()> {
        let Problem { dims: [batch, heads, length, dim], pairs, .. } = *problem;
        if 2 * pairs < dim {
            copy(launch, *spread, &self.x.slice(3, 2 * pairs..dim)?, &out.slice(3, 2 * pairs..dim)?)?;
        }
        if let Some(cache) = self.cache.as_ref().filter(|cache| !cache.is(out)) {
            copy(launch, *spread, cache, out)?;
        }
        if pairs == 0 || length == 0 {
            return Ok(());
        }
        let capacity = self.cache.as_ref().map(|cache| cache.shape()[2]);
        let max_slots = capacity.unwrap_or(usize::MAX);
        let bound = self.cos.shape()[0].min(if self.slots.is_some() { usize::MAX } else { max_slots });
        let elem = launch.elem(self.positions.as_ref().unwrap_or(out))?;
        let mut places = |name, given: &Option<Tensor>, bound| -> Result<_> {
            let Some(given) = given else { return Ok((None, None)) };
            let given = given.broadcast_to([batch, length])?;
            if self.cache.as_ref().is_some_and(|cache| cache.is(out)) {
                check_indices(launch, name, &given, bound)?;
            }
            Ok((Some(launch.rows(&given).scalar()), Some(launch.index_fault(name, bound)?)))
        };
        let (positions, bad_position) = places("positions", &self.positions, bound)?;
        let (slots, bad_slot) = places("slots", &self.slots, max_slots)?;
        let ((x, x_partner), (out, out_partner)) = (self.firsts(&self.x, pairs)?, self.firsts(out, pairs)?);
        // SAFETY: `problem` checked that both features of every pair lie inside `x` and `out`, and
        // it or the faults keep every position and slot inside the tables and the cache.
        unsafe {
            launch!(
                launch,
                rope_kernel::launch_unchecked,
                launch.lanes(),
                launch.rows(&x).also_shifted_by(x_partner),
                launch.rows(&self.cos),
                launch.rows(&self.sin),
                positions.into(),
                slots.into(),
                launch.rows_mut(&out)?.also_shifted_by(out_partner),
                bad_position.into(),
                bad_slot.into(),
                row_count(&x),
                length,
                heads,
                self.turned_heads.unwrap_or(heads),
                capacity.into(),
                x_partner,
                out_partner,
                self.direction,
                *spread,
                [launch.elem(&out)?, launch.elem(&self.cos)?, elem],
            );
        }
        Ok(())
    }

    fn cost(problem: &Problem) -> Cost {
        let elements: usize = problem.dims.iter().product();
        Cost { flops: 3 * elements, bytes: 2 * elements * problem.output.dtype.size() }
    }

    fn reference(&self, problem: &Problem) -> Result<Vec<f64>> {
        let Problem { dims: [batch, heads, length, dim], pairs, .. } = *problem;
        let (cos, sin) = (self.cos.to_f64()?, self.sin.to_f64()?);
        let positions = match &self.positions {
            Some(positions) => positions.broadcast_to([batch, length])?.to_f64()?,
            None => (0..batch * length).map(|token| (token % length) as f64).collect(),
        };
        let slots = self.slots.as_ref().map(|slots| slots.broadcast_to([batch, length])?.to_f64());
        let slots = slots.unwrap_or_else(|| Ok(positions.clone()))?;
        let mut x = self.x.to_f64()?;
        let mut cache = self.cache.as_ref().map(Tensor::to_f64).transpose()?;
        for (row, features) in x.chunks_mut(dim).enumerate() {
            let token = row / (heads * length) * length + row % length;
            let (position, slot) = (positions[token] as usize, slots[token] as usize);
            let rotates = row / length % heads < self.turned_heads.unwrap_or(heads);
            for pair in (0..pairs).filter(|_| rotates) {
                let (i, j) = match self.pairing {
                    Pairing::Halves => (pair, pair + pairs),
                    Pairing::Interleaved => (2 * pair, 2 * pair + 1),
                };
                let (cos, sin) =
                    (cos[position * pairs + pair], sin[position * pairs + pair] * f64::from(self.direction));
                let (a, b) = (features[i], features[j]);
                (features[i], features[j]) = (a * cos - b * sin, b * cos + a * sin);
            }
            if let Some(cache) = &mut cache {
                cache[(row / length * problem.output.shape[2] + slot) * dim..][..dim]
                    .copy_from_slice(features);
            }
        }
        Ok(cache.unwrap_or(x))
    }
}

impl Listed for Rope {
    fn from_args(args: &mut Args) -> Result<Self> {
        let interleaved = args.optional_attr("interleaved")?.unwrap_or(false);
        Ok(Self {
            x: args.tensor("x")?,
            cos: args.tensor("cos")?,
            sin: args.tensor("sin")?,
            positions: args.optional_tensor("positions"),
            turned_heads: args.optional_attr("turned_heads")?,
            cache: args.optional_tensor("cache"),
            slots: args.optional_tensor("slots"),
            direction: 1.0,
            pairing: if interleaved { Pairing::Interleaved } else { Pairing::Halves },
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        vec![
            case([dtype, DType::F32, DType::I32], [2, 5, 31, 64], 32),
            case([dtype, dtype, DType::I64], [2, 3, 11, 64], 12).attr("interleaved", true),
            case([dtype, dtype, DType::I32], [1, 1, 2, 3], 0),
            Case::new().random("x", dtype, [2, 3, 7, 32]).random("cos", dtype, [9, 16]).random(
                "sin",
                dtype,
                [9, 16],
            ),
            cached(case([dtype, DType::F32, DType::I32], [2, 6, 3, 64], 32)).attr("turned_heads", 3),
            case([dtype, DType::F32, DType::I32], [1, 4, 3, 64], 32)
                .random("cache", dtype, [1, 4, 11, 64])
                .values("slots", DType::I32, [3], &[10.0, 0.0, 4.0]),
        ]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let pairs = draw.width();
        let dim = 2 * pairs + draw.pick(&[0, 0, 1, 32]);
        let shape = [draw.size(1..=3), draw.size(1..=4), draw.size(1..=9), dim];
        let dtypes = [dtype, draw.pick(DType::FLOATS), draw.pick(&[DType::I32, DType::I64])];
        let case = case(dtypes, shape, pairs).attr("interleaved", draw.flag());
        let case = case.attr("turned_heads", shape[1] - draw.size(0..=1));
        if dim == 2 * pairs && draw.flag() { cached(case) } else { case }
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![case([DType::F32, DType::F32, DType::I32], [1, 32, 2048, 128], 64)]
    }
}

fn case([x, tables, positions]: [DType; 3], shape: [usize; 4], pairs: usize) -> Case {
    Case::new()
        .random("x", x, shape)
        .random("cos", tables, [200, pairs])
        .random("sin", tables, [200, pairs])
        .filled("positions", positions, [shape[0], shape[2]], Fill::Below(200))
}

/// `case` with a cache, and positions that differ.
fn cached(mut case: Case) -> Case {
    let (dtype, mut shape) = (case.inputs[0].dtype, case.inputs[0].shape.clone());
    case.inputs[3].shape = vec![1, shape[2]];
    case.inputs[3].fill = Fill::Values((0..shape[2]).map(|token| (token * 7 % 11) as f64).collect());
    shape[2] = 11;
    case.random("cache", dtype, shape)
}
