//! The fixed cases of a quick run. Nearly all of a run's time goes into compiling, and most cases need new kernels.

use std::collections::BTreeMap;

use kiln_launch::{Case, Context, Operator};

use crate::Effort;

/// The runs that `effort` asks for among `cases`: each a case, and its variant unless that is every one.
pub(crate) fn of<'a>(
    operator: &Operator,
    context: &Context,
    cases: &'a [Case],
    effort: Effort,
) -> Vec<(&'a Case, Option<&'static str>)> {
    let Some(most) = effort.fixed_cases else {
        return cases.iter().map(|case| (case, effort.variant)).collect();
    };
    let (mut offers, mut runs) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for case in cases {
        match operator.blank(context, case) {
            Ok(call) if call.outputs().iter().any(|(_, output)| output.numel() > 0) => {
                for variant in call.variants(context.device()) {
                    offers.entry(variant).or_default().push(case);
                }
            }
            // A case with no result compiles nothing, and one that is refused must be reported.
            _ => runs.push((case, effort.variant)),
        }
    }
    offers.retain(|name, _| effort.covers(operator, name, context.device()));
    for (turn, (variant, cases)) in (effort.seed as usize % 1000..).zip(offers) {
        runs.extend(spread(cases.len(), most, turn).map(|at| (cases[at], Some(variant))));
    }
    runs
}

/// Up to `most` places below `len`, one from each of so many equal parts. A list has the same cases for each type, so
/// each part gives another of its own, starting from number `first`.
fn spread(len: usize, most: usize, first: usize) -> impl Iterator<Item = usize> {
    let parts = most.min(len);
    (0..parts).map(move |part| {
        let (start, end) = (part * len / parts, (part + 1) * len / parts);
        start + (first + part * (end - start).div_ceil(parts)) % (end - start)
    })
}

#[cfg(test)]
mod tests {
    use super::spread;

    #[test]
    fn a_sample_has_another_case_in_each_type_and_all_of_a_short_list() {
        assert_eq!(spread(27, 3, 1).collect::<Vec<_>>(), [1, 9 + 4, 18 + 7]);
        assert_eq!(spread(2, 3, 5).collect::<Vec<_>>(), [0, 1]);
        assert_eq!(spread(0, 3, 0).count(), 0);
    }
}
