//! Seeded random graphs. Each node is also run at once, by a plain call of kiln's that shares no code with the graph's.

use kiln::{
    DType::{self, BF16, Bool, F16, F32, F64, I8, I32, I64, U8, U32},
    Result, Session, Tensor,
    ops::{Binary, Concat, Conv, Expr, Map, Reduce, Reduction, Unary},
};
use kiln_graph::{ConvOptions, Explanation, Graph, Input, Scalar, Slice, Value};
use rand::{
    Rng, SeedableRng,
    rngs::StdRng,
    seq::{IndexedRandom, SliceRandom},
};

use crate::{SESSIONS, assert_close, patterns, values};

const STEPS: usize = 24;

/// A node, and its result.
type Pair = (Value, Tensor);

struct Generator<'a> {
    session: &'a Session,
    random: StdRng,
    graph: Graph,
    /// What makes each input, and whether it is donated.
    inputs: Vec<(Box<dyn Fn() -> Tensor + 'a>, bool)>,
    pairs: Vec<Pair>,
    /// Whether it has all types and only nodes that must keep every bit. Otherwise it has f32 and only smooth functions.
    is_exact: bool,
}

impl<'a> Generator<'a> {
    fn dtype(&mut self) -> DType {
        let all = [F32, F32, BF16, BF16, F16, F64, I8, U8, I32, I32, U32, I64, Bool];
        if self.is_exact { *all.choose(&mut self.random).unwrap() } else { F32 }
    }

    /// One with its dimensions in any order in memory, and perhaps with gaps.
    fn input(&mut self, shape: &[usize], dtype: DType) -> Result<Pair> {
        let (session, shape, seed, gap) =
            (self.session, shape.to_vec(), self.inputs.len(), self.random.random_range(0..2));
        let mut order: Vec<_> = (0..shape.len()).collect();
        if self.random.random_bool(0.3) {
            order.shuffle(&mut self.random);
        }
        let make = move || {
            let mut stored = shape.clone();
            order.iter().zip(&shape).for_each(|(&place, len)| stored[place] = len + gap);
            let whole = values(session, &stored, dtype, seed).permute(&order).unwrap();
            shape.iter().zip(0..).fold(whole, |view, (len, dim)| view.slice(dim, gap..len + gap).unwrap())
        };
        let tensor = make();
        self.inputs.push((Box::new(make), self.random.random_bool(0.5)));
        Ok((self.graph.input(tensor.shape(), dtype)?, tensor))
    }

    /// Mostly the last, so that chains grow.
    fn any(&mut self) -> Pair {
        if self.random.random_bool(0.7) { self.pairs.last() } else { self.pairs.choose(&mut self.random) }
            .unwrap()
            .clone()
    }

    /// One that broadcasts to `shape`: an earlier node, a constant or a new input.
    fn partner(&mut self, shape: &[usize], dtype: DType) -> Result<Pair> {
        let fitting =
            self.pairs.iter().filter(|(_, own)| own.broadcast_to(shape).is_ok()).cloned().collect::<Vec<_>>();
        let mut own: Vec<_> =
            shape.iter().map(|&len| if self.random.random_bool(0.3) { 1 } else { len }).collect();
        own.drain(..self.random.random_range(0..=own.len()) / 2);
        match (self.random.random_range(0..4), fitting.choose(&mut self.random)) {
            (0 | 1, Some(earlier)) => self.cast(earlier, dtype),
            (2, _) => {
                let value = if dtype.is_float() { 0.1 } else { 1.0 }
                    * f64::from(self.random.random_range(0..if dtype == Bool { 2 } else { 100 }));
                let tensor = self.session.tensor_from_f64(&[value], &[], dtype)?.broadcast_to(&own)?;
                Ok((self.graph.full(&own, Scalar::Float(value), dtype)?, tensor))
            }
            _ => self.input(&own, dtype),
        }
    }

    fn cast(&mut self, (value, tensor): &Pair, dtype: DType) -> Result<Pair> {
        Ok((self.graph.cast(*value, dtype)?, self.session.cast(tensor, dtype)?))
    }

    fn slices(&mut self, shape: &[usize]) -> Vec<Slice> {
        let slice = |&len: &usize| {
            let (start, step) = (self.random.random_range(0..=len / 3), self.random.random_range(1..3));
            if self.random.random_bool(0.5) {
                (0..len).into()
            } else {
                Slice { start, len: (len - start).div_ceil(step), step }
            }
        };
        shape.iter().map(slice).collect()
    }

    fn elementwise(&mut self, pair: Pair) -> Result<Pair> {
        use {Binary::*, Unary::*};
        let ((x, tensor), session) = (&pair, self.session);
        let (shape, dtype) = (tensor.shape(), tensor.dtype());
        let (unary, binary): (&[_], &[_]) = match dtype {
            _ if !self.is_exact => (&[Neg, Abs, Relu, Tanh, Sigmoid], &[Add, Sub, Mul, Maximum]),
            Bool => (&[BitwiseNot], &[BitwiseAnd, BitwiseOr, BitwiseXor, Eq]),
            _ if dtype.is_float() => (&[Neg, Relu, Floor, Tanh, Exp], &[Add, Sub, Mul, Div, Minimum, Lt, Eq]),
            _ => (&[Neg, Abs, BitwiseNot], &[Add, Sub, Mul, Mul, Maximum, BitwiseXor, BitwiseRightShift, Ge]),
        };
        match self.random.random_range(0..8) {
            0 | 1 => {
                let function = *unary.choose(&mut self.random).unwrap();
                Ok((self.graph.unary(function, *x)?, session.eval(Expr::from(tensor).unary(function))?))
            }
            2 if self.is_exact => {
                let dtype = self.dtype();
                self.cast(&pair, dtype)
            }
            3 => {
                let condition =
                    if self.is_exact { self.partner(shape, Bool)? } else { self.input(shape, Bool)? };
                let other = self.partner(shape, dtype)?;
                let map = Map::new(Expr::from(condition.1).select(other.1, tensor)).dtype(dtype);
                Ok((self.graph.select(condition.0, other.0, *x)?, session.run(&map)?))
            }
            _ => {
                let (function, mut sides) =
                    (*binary.choose(&mut self.random).unwrap(), [self.partner(shape, dtype)?, pair.clone()]);
                sides.shuffle(&mut self.random);
                let [a, b] = sides;
                Ok((
                    self.graph.binary(function, a.0, b.0)?,
                    session.eval(Expr::from(a.1).binary(function, b.1))?,
                ))
            }
        }
    }

    fn arranging(&mut self, (x, tensor): Pair) -> Result<Pair> {
        let (session, mut shape, dtype) = (self.session, tensor.shape().to_vec(), tensor.dtype());
        let sliced = |tensor: &Tensor, slices: &[Slice]| {
            let pairs = || slices.iter().zip(tensor.layout().strides());
            let offset =
                tensor.layout().offset() + pairs().map(|(slice, stride)| slice.start * stride).sum::<usize>();
            let (shape, strides): (Vec<_>, Vec<_>) =
                pairs().map(|(slice, stride)| (slice.len, slice.step * stride)).unzip();
            tensor.as_strided(shape, strides, offset)
        };
        let dim = self.random.random_range(0..shape.len());
        match self.random.random_range(0..8) {
            0 | 1 => {
                let mut order: Vec<_> = (0..shape.len()).collect();
                order.shuffle(&mut self.random);
                Ok((self.graph.permute(x, &order)?, tensor.permute(order)?))
            }
            2 if shape.len() < 4 && tensor.numel() < 500 => {
                shape.insert(0, 2);
                Ok((self.graph.broadcast(x, &shape)?, tensor.broadcast_to(shape)?))
            }
            3 => {
                let slices = self.slices(&shape);
                Ok((self.graph.slice(x, &slices)?, sliced(&tensor, &slices)?))
            }
            4 => {
                let (slices, whole) = (self.slices(&shape), session.cast(&tensor, dtype)?);
                let place = sliced(&whole, &slices)?;
                let part = self.partner(place.shape(), dtype)?;
                session.copy_into(&part.1.broadcast_to(place.shape())?, &place)?;
                Ok((self.graph.assign(x, &slices, part.0)?, whole))
            }
            5 if tensor.numel() < 500 => {
                let (other, values) = self.partner(&shape, dtype)?;
                let parts = [x, self.graph.broadcast(other, &shape)?];
                Ok((
                    self.graph.concat(&parts, dim)?,
                    session.run(&Concat::new([&tensor, &values.broadcast_to(shape)?], dim as isize))?,
                ))
            }
            _ => {
                if shape.len() > 2 && dim > 0 {
                    shape[dim - 1] *= shape.remove(dim);
                } else if shape.len() < 4 && shape[dim].is_multiple_of(2) {
                    shape.splice(dim..=dim, [2, shape[dim] / 2]);
                } else {
                    shape.reverse();
                }
                Ok((self.graph.reshape(x, &shape)?, session.cast(&tensor, dtype)?.reshape(shape)?))
            }
        }
    }

    /// A product, a reduction, or an operator in pieces. Results are kept small, so that errors do not grow.
    fn summing(&mut self, (x, tensor): Pair) -> Result<Pair> {
        let (session, shape) = (self.session, tensor.shape());
        let (dim, last) = (self.random.random_range(0..shape.len()), shape.len() - 1);
        let mean = |x: Expr| session.run(&Reduce::new(Reduction::Mean, x, [last as isize]).keep_dims(true));
        let (y, sums) = match self.random.random_range(0..7) {
            0 => {
                return Ok((
                    patterns::softmax(&mut self.graph, x, dim)?[0],
                    session.softmax(&tensor, dim as isize)?,
                ));
            }
            1 => {
                return Ok((
                    patterns::gelu(&mut self.graph, x, 2f64.sqrt())?,
                    session.eval(Expr::from(&tensor).gelu())?,
                ));
            }
            2 => {
                let is_centered = self.random.random();
                let y = if is_centered {
                    Expr::from(&tensor) - mean((&tensor).into())?
                } else {
                    (&tensor).into()
                };
                let normed = session.eval(&y / (Expr::from(mean(&y * &y)?) + 0.1).sqrt())?;
                return Ok((patterns::norm(&mut self.graph, x, last, is_centered)?, normed));
            }
            3 => {
                let reduction = *[Reduction::Mean, Reduction::Max].choose(&mut self.random).unwrap();
                let reduced =
                    session.run(&Reduce::new(reduction, &tensor, [dim as isize]).keep_dims(true))?;
                return Ok((self.graph.reduce(reduction, x, &[dim])?, reduced));
            }
            4 if shape.len() > 2 => {
                let filter = self.input(&[&[4, shape[1]], &[3, 3][..shape.len() - 2]].concat(), F32)?;
                let options = ConvOptions { padding: vec![1; shape.len() - 2], ..Default::default() };
                let sums = session.run(&Conv::new(&tensor, &filter.1).padding(&options.padding))?;
                (self.graph.conv(x, filter.0, None, options)?, sums)
            }
            _ => {
                let weight = self.input(&[shape[last], 6], F32)?;
                (self.graph.matmul(x, weight.0)?, session.matmul(&tensor, &weight.1)?)
            }
        };
        self.pairs.push((y, sums.clone()));
        Ok((self.graph.binary_scalar(Binary::Mul, y, 0.125)?, session.eval(Expr::from(sums) * 0.125)?))
    }
}

/// Checks the graph of `seed`, and gives the numbers of its calls, fused and unfused.
fn check(session: &Session, seed: u64, is_exact: bool) -> Result<[usize; 2]> {
    let (random, graph) = (StdRng::seed_from_u64(seed), Graph::new(session));
    let mut g = Generator { session, random, graph, inputs: Vec::new(), pairs: Vec::new(), is_exact };
    let (shape, dtype) =
        (*[&[4, 6][..], &[2, 3, 20], &[2, 4, 3, 6]].choose(&mut g.random).unwrap(), g.dtype());
    let first = g.input(shape, dtype)?;
    g.pairs.push(first);
    for _ in 0..STEPS {
        let pair = g.any();
        let next = match g.random.random_range(0..10) {
            0..3 => g.arranging(pair),
            3..5 if !is_exact => g.summing(pair),
            _ => g.elementwise(pair),
        }?;
        g.pairs.push(next);
    }
    let returned = g.pairs.choose_multiple(&mut g.random, 4).chain(g.pairs.last());
    let (outputs, wanted): (Vec<_>, Vec<_>) = returned.cloned().unzip();
    let mut counts = [0; 2];
    for (plan, count) in
        [g.graph.clone().plan(&outputs)?, g.graph.plan_unfused(&outputs)?].iter().zip(&mut counts)
    {
        let tensors: Vec<_> = g.inputs.iter().map(|(make, is_donated)| (make(), *is_donated)).collect();
        let inputs = tensors
            .iter()
            .map(|(own, is_donated)| if *is_donated { Input::Donated(own.clone()) } else { own.into() });
        let mut explanation = Explanation::default();
        let results = plan.run_explained(inputs, &mut explanation)?;
        let what = format!("seed {seed} on {}\n{explanation}", session.backend());
        for (got, want) in results.iter().zip(&wanted) {
            assert_close(got, want, 0.0, &what);
            let bits = |tensor: &Tensor| match tensor.dtype().is_float() {
                true => tensor.to_f64().map(|all| {
                    all.iter()
                        .map(|own| if own.is_nan() { 1 } else { (own + 0.0).to_bits() as i64 })
                        .collect()
                }),
                false => session.cast(tensor, I64)?.to_vec::<i64>(),
            };
            assert!(!is_exact || bits(got)? == bits(want)?, "{what}");
        }
        for ((tensor, _), (make, _)) in
            tensors.iter().zip(&g.inputs).filter(|((_, is_donated), _)| !is_donated)
        {
            assert_eq!(tensor.to_f64()?, make().to_f64()?, "a shared input has changed: {what}");
        }
        *count = explanation.calls().iter().map(|call| call.count).sum();
    }
    Ok(counts)
}

/// `KILN_TEST_CASES` and `KILN_TEST_SEED` choose the graphs, as they do an operator's cases.
fn check_all(is_exact: bool) {
    let setting =
        |name: &str, default: u64| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (cases, first) = (setting("KILN_TEST_CASES", 2), setting("KILN_TEST_SEED", 0));
    for session in SESSIONS.iter() {
        let count = if session.backend() == "cpu" { 4 + 2 * cases } else { 1 + cases / 2 };
        let each = (first..first + count).map(|seed| {
            check(session, seed, is_exact).unwrap_or_else(|error| panic!("seed {seed}: {error}"))
        });
        let [fused, unfused] = each.fold([0; 2], |sums, own| [sums[0] + own[0], sums[1] + own[1]]);
        assert!(fused < unfused, "nothing was fused");
    }
}

#[test]
fn chains_of_every_type_keep_every_bit() {
    check_all(true);
}

#[test]
fn products_reductions_and_patterns_keep_the_stated_accuracy() {
    check_all(false);
}
