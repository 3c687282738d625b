//! Each operation of the tile language, against the same on the host.

use kiln::kernel::*;

use crate::SESSIONS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Formula {
    Functions,
    Masks,
    Reductions,
    Transposes,
    Variables,
    Products,
    Cells,
    Decoded,
    Through,
}

const FORMULAS: [Formula; 9] = [
    Formula::Functions,
    Formula::Masks,
    Formula::Reductions,
    Formula::Transposes,
    Formula::Variables,
    Formula::Products,
    Formula::Cells,
    Formula::Decoded,
    Formula::Through,
];

/// A formula of two square matrices, each of which is one tile.
struct Blocks {
    a: Tensor,
    b: Tensor,
    formula: Formula,
}

const SIDE: usize = 40;

cuts! { Cuts:
    cpu { rows: 40, cols: 40, depth: 16 }
    gpu { rows: 40, cols: 40, depth: 16 } { rows: 40, cols: 40, depth: 16, stages: 1, warps_across: 2 } { rows: 40, cols: 40 }
}

impl Op for Blocks {
    const NAME: &str = "blocks";
    const ERROR_FLOOR: f64 = 1.0;
    type Problem = (Output, Formula);
    type Variant = Cuts;

    inputs!(a, b);

    fn problem(&self) -> Result<Self::Problem> {
        Check(Self::NAME).float("a", &self.a)?;
        Check(Self::NAME).limit(self.a.shape()[1], SIDE, || "a side".into())?;
        Ok((Output::like(&self.a), self.formula))
    }

    fn output((output, _): &Self::Problem) -> Output {
        output.clone()
    }

    fn plans((output, formula): &Self::Problem, device: &Device) -> Vec<Plan<Cuts>> {
        let mut plans = Cuts::default_plans(output, device);
        plans.retain(|plan| {
            plan.variant.0.depth > 0
                || !matches!(formula, Formula::Products | Formula::Decoded | Formula::Through)
        });
        plans
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        _: &Self::Problem,
        cuts: &Cuts,
        out: &Tensor,
    ) -> Result<()> {
        let (inputs, map, view) =
            (launch.maps(&self.a, &self.b)?, launch.map_mut(out)?, launch.matrices_mut(out)?);
        launch!(
            launch,
            kernel::launch,
            inputs,
            map,
            view.scalar(),
            cuts.cut(launch)?,
            self.formula,
            launch.elem(out)?
        );
        Ok(())
    }

    fn reference(&self, _: &Self::Problem) -> Result<Vec<f64>> {
        let (all_a, all_b, side) = (self.a.to_f64()?, self.b.to_f64()?, self.a.shape()[1]);
        let element = |at: usize| {
            let (top, row, col) = (at / (side * side) * side * side, at / side % side, at % side);
            let [a, b] =
                [&all_a, &all_b].map(|all| move |row: usize, col: usize| all[top + row * side + col]);
            let (x, y, each) = (a(row, col), b(row, col), || 0..side);
            match self.formula {
                Formula::Functions => {
                    (x.tanh() - y.sin() * 2.0).max(-x) / (y.abs() + 1.0).sqrt() + (x * 3.0).exp() + (-y).exp()
                }
                Formula::Masks if (col <= row && x > y) || row == 2 * col => (row * 3) as f64 - col as f64,
                Formula::Masks => b(0, col),
                Formula::Reductions => {
                    each().map(|col| a(row, col) + 1.0).sum::<f64>()
                        - each().map(|row| b(row, col) - 2.0).fold(f64::MIN, f64::max)
                        + each().map(|col| b(row, col) + 2.0).fold(f64::MAX, f64::min)
                }
                Formula::Transposes => a(col, row) * b(col, row) + x + b(0, row),
                Formula::Variables => x * 2.0 + 3.0 * x + (x + 3.0 * y) + (a(col, row) + 3.0 * b(col, row)),
                Formula::Products => {
                    each().map(|k| a(row, k) * b(col, k) + (a(k, row) + 1.0) * (b(k, col) + 1.0)).sum()
                }
                Formula::Cells => x * (row + 1) as f64 + col as f64 - y,
                Formula::Decoded => each()
                    .map(|k| a(row, k) * f64::from((word(k / RUN * RUN, col) >> (k % RUN * 4)) & 15))
                    .sum(),
                Formula::Through => {
                    let term = |matrix: usize, k: usize| {
                        all_a[(matrix * side + row) * side + k] * all_b[(matrix * side + k) * side + col]
                    };
                    (1..MATRICES).flat_map(|matrix| each().map(move |k| term(matrix, k))).sum()
                }
            }
        };
        Ok((0..all_a.len()).map(element).collect())
    }
}

#[cube(launch, address_type = "dynamic")]
fn kernel<E: Numeric>(
    inputs: &TensorMapInputs<E>,
    out: &mut TileMapMut<E>,
    view: &mut ViewMut<E>,
    cut: &Cut,
    #[comptime] formula: Formula,
    #[define(E)] _elem: ElemType,
) {
    let all = cut.first(SIDE, out.cols());
    // One tile for each matrix, whatever the number of cores.
    for at in cut.tiles(view.len.min(1usize) * MATRICES, 1usize, 1usize) {
        let (a, b) = (inputs.lhs.load(all, all), inputs.rhs.load(all, all));
        match formula {
            Formula::Functions => {
                let result = (a.tanh() - b.sin() * 2.0f32).maximum(-a) / (b.abs() + 1.0f32).sqrt();
                out.store(all, all, result + (a * 3.0f32).exp() + (-b).fast_exp());
            }
            Formula::Masks => {
                let (rows, cols) = (a.row_indices(), a.col_indices());
                let mask = (cols.le(rows) & a.gt(b)) | !rows.ne(cols * 2i32);
                if !rows.lt(0i32).any() && cols.eq(0i32).any() {
                    let numbers = (rows * 3i32 - cols).cast::<f32>();
                    out.store(all, all, mask.select::<f32>(numbers, inputs.rhs.load_row(all)));
                }
            }
            Formula::Reductions => {
                // Each would be wrong if it took in the zeros past the edges.
                out.store(all, all, (a + 1.0f32).row_sum() - (b - 2.0f32).col_max() + (b + 2.0f32).row_min());
            }
            Formula::Transposes => {
                out.store(all, all, (a * b).transpose() + a + inputs.rhs.load_row(all).transpose())
            }
            Formula::Variables => {
                let mut sum = a;
                let (doubled, before) = (sum * 2.0f32, sum + 0.0f32);
                let mut old = Block::zeros(all, all);
                for _ in 0..view.len.min(1usize) * 3 {
                    old += before;
                    sum += b;
                }
                sum = sum + sum.transpose();
                out.store(all, all, doubled + old + sum);
            }
            Formula::Products => {
                let mut sum = (a.transpose() + 1.0f32).dot(b + 1.0f32);
                for k in cut.steps(out.cols()) {
                    sum += inputs.lhs.load(all, k).dot(inputs.rhs.load(all, k).transpose());
                }
                out.store(all, all, sum);
            }
            Formula::Decoded => {
                let mut sum = Block::zeros(all, all);
                for k in cut.steps(out.cols()) {
                    let weights = Block::decode::<f32>(
                        k,
                        all,
                        RUN,
                        |row, col| list_of(word(row, col)),
                        |words, _, _| nibbles(&words),
                    );
                    sum += inputs.lhs.load(all, k).dot(weights);
                }
                out.store(all, all, sum);
            }
            Formula::Through => {
                let mut sum = Block::zeros(all, all);
                for k in cut.steps(out.cols()).through(MATRICES - 1) {
                    sum += inputs.lhs.load_from(1usize, all, k).dot(inputs.rhs.load_from(1usize, k, all));
                }
                out.store(all, all, sum);
            }
            Formula::Cells => {
                let mapped = a.map::<f32>(|x, row, col| x * f32::cast_from(row + 1) + f32::cast_from(col));
                for cell in mapped.cells_with::<Const<1>>(b) {
                    let row = view.start(at.matrix) + cell.row * view.pitch;
                    view.store::<f32, Const<1>>(row, cell.col, cell.values - cell.others);
                }
            }
        }
    }
}

const MATRICES: usize = 3;

/// The values in a packed word.
const RUN: usize = 8;

#[cube]
fn word(row: usize, col: usize) -> u32 {
    (row * 1_234_567 + col * 76_543_211) as u32
}

#[cube]
fn list_of(word: u32) -> Sequence<u32> {
    let mut words = Sequence::new();
    words.push(word);
    words
}

#[cube]
fn nibbles(words: &Sequence<u32>) -> Sequence<f32> {
    let mut values = Sequence::new();
    #[unroll]
    for at in 0..RUN {
        values.push(f32::cast_from((*words.index(0usize) >> comptime!(4 * at as u32)) & 15));
    }
    values
}

impl Listed for Blocks {
    const MODERATE: &[&str] = &["a", "b"];

    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self {
            a: args.tensor("a")?,
            b: args.tensor("b")?,
            formula: FORMULAS[args.attr::<usize>("formula")?],
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let side = if dtype == DType::F16 { 37 } else { SIDE };
        (0..FORMULAS.len()).map(|formula| case(dtype, side, formula)).collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        case(dtype, draw.size(1..=SIDE), draw.size(0..=FORMULAS.len() - 1))
    }
}

fn case(dtype: DType, side: usize, formula: usize) -> Case {
    let shape = [MATRICES, side, side];
    Case::new().random("a", dtype, shape).random("b", dtype, shape).attr("formula", formula)
}

kiln_check::tests!(Blocks);

/// A quick run takes only some of the cases above.
#[test]
fn every_formula_is_right_on_every_backend() {
    for (s, formula) in SESSIONS.iter().flat_map(|s| FORMULAS.map(|formula| (s, formula))) {
        let waves =
            |step: f32| (0..MATRICES * 37 * 37).map(|at| (at as f32 * step).sin()).collect::<Vec<_>>();
        let [a, b] = [0.7, 1.3].map(|step| s.tensor(&waves(step), [MATRICES, 37, 37]).unwrap());
        let op = Blocks { a, b, formula };
        let (got, wanted) =
            (s.run(&op).unwrap().to_f64().unwrap(), op.reference(&op.problem().unwrap()).unwrap());
        let is_near = |(got, wanted): (&f64, &f64)| (got - wanted).abs() <= 1e-5 * (1.0 + wanted.abs());
        assert!(got.iter().zip(&wanted).all(is_near), "{formula:?} on {}", s.backend());
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Mistake {
    UnequalExtents,
    UnequalK,
    WholeRows,
    NarrowVariable,
    BroadcastOperand,
    HugeBlock,
}

struct Mistaken(Tensor, Mistake);

cuts! { Whole: cpu { rows: 16, depth: 32 } gpu { rows: 16, depth: 32 } }

impl Op for Mistaken {
    const NAME: &str = "mistaken";
    type Problem = Summary;
    type Variant = Whole;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.0)]
    }

    fn problem(&self) -> Result<Summary> {
        Ok(Summary::new(Output::like(&self.0), 1))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, cuts: &Whole, out: &Tensor) -> Result<()> {
        launch!(
            launch,
            mistaken::launch,
            launch.map(&self.0)?,
            launch.map_mut(out)?,
            cuts.cut(launch)?,
            self.1
        );
        Ok(())
    }
}

#[cube(launch, address_type = "dynamic")]
fn mistaken(x: &TileMap<f32>, out: &mut TileMapMut<f32>, cut: &Cut, #[comptime] mistake: Mistake) {
    let (few, huge) = (cut.first(8usize, x.cols()), cut.first(1_000_000usize, x.cols()));
    for at in out.tiles(cut) {
        let block = x.load(at.rows, few);
        match mistake {
            Mistake::UnequalExtents => out.store(at.rows, few, block + block.transpose()),
            Mistake::UnequalK => out.store(at.rows, few, block.dot(block)),
            Mistake::WholeRows => out.store(at.rows, at.cols, x.load(few, few).dot(x.load(few, at.cols))),
            Mistake::NarrowVariable => {
                let mut column = Block::column(at.rows, 0.0f32);
                column += block;
            }
            Mistake::BroadcastOperand => out.store(at.rows, few, block.dot(x.load_row(few))),
            Mistake::HugeBlock => {
                let mut sum = Block::zeros(at.rows, huge);
                sum += 1.0f32;
            }
        }
    }
}

#[test]
fn a_mistake_is_an_error_that_names_the_cure() {
    for s in SESSIONS.iter() {
        for (mistake, cure) in [
            (Mistake::UnequalExtents, "load both with the same extent, or `transpose` one"),
            (Mistake::UnequalK, "load both with the same step"),
            (Mistake::WholeRows, "give the cut `cols`"),
            (Mistake::NarrowVariable, "declare it with `Block::full`"),
            (Mistake::BroadcastOperand, "take `row_sum`"),
            (Mistake::HugeBlock, "list smaller sizes"),
        ] {
            let op = Mistaken(s.tensor(&[1.0f32; 64], [8, 8]).unwrap(), mistake);
            let error = s.run(&op).and_then(|out| out.to_f64()).unwrap_err().to_string();
            assert!(error.contains(cure) && error.contains("mistaken"), "{mistake:?}: {error}");
        }
    }
}
