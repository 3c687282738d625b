//! Three kinds of matrix. Each is a graph's Laplacian with a little more on the diagonal, so CG can solve it.

use kiln::sparse::Triplets;

/// Where a matrix has its entries.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// The seven points of a 3-D Poisson problem.
    Stencil,
    /// A graph in which the share of nodes with more than `d` edges falls as `d^-1.5`, in no order.
    PowerLaw,
    /// A graph whose edges join any two nodes alike.
    Uniform,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Stencil, Self::PowerLaw, Self::Uniform];

    pub fn name(self) -> &'static str {
        ["stencil", "power-law", "uniform"][self as usize]
    }

    /// One with about this many entries. A few are repeats.
    pub fn matrix(self, entries: usize) -> Triplets {
        let side = (entries as f64 / 7.0).cbrt().ceil() as u32;
        let nodes = if self == Self::Stencil { side.pow(3) } else { entries as u32 / 10 };
        let node = |draw: u64| match self {
            // The multiplier is a prime, which scatters the hubs.
            Self::PowerLaw => {
                ((share(draw).powi(3) * f64::from(nodes)) as u64 * 2_654_435_761 % u64::from(nodes)) as u32
            }
            _ => (share(draw) * f64::from(nodes)) as u32,
        };
        let edges: Vec<_> = match self {
            Self::Stencil => {
                let before = |point: u32| {
                    [1, side, side * side]
                        .map(|step| (!(point / step).is_multiple_of(side)).then(|| (point, point - step)))
                };
                (0..nodes).flat_map(before).flatten().collect()
            }
            _ => (0..(entries as u64 - u64::from(nodes)) / 2)
                .map(|edge| (node(2 * edge), node(2 * edge + 1)))
                .collect(),
        };
        let mut diagonal = vec![if self == Self::Stencil { 6.0 } else { 0.01 }; nodes as usize];
        if self != Self::Stencil {
            edges.iter().flat_map(|&(a, b)| [a, b]).for_each(|end| diagonal[end as usize] += 1.0);
        }
        let links = edges.into_iter().flat_map(|(a, b)| [(a, b, -1.0), (b, a, -1.0)]);
        let entries = (0..).zip(diagonal).map(|(node, value)| (node, node, value)).chain(links).collect();
        Triplets { shape: [nodes as usize; 2], entries }
    }
}

/// A number from 0 up to 1 that looks random.
fn share(draw: u64) -> f64 {
    let mut hasher = std::hash::DefaultHasher::new();
    std::hash::Hasher::write_u64(&mut hasher, draw);
    (std::hash::Hasher::finish(&hasher) >> 11) as f64 / (1u64 << 53) as f64
}
