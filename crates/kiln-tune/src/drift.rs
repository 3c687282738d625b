//! Telling a lasting change in a problem's time from noise.

use std::collections::VecDeque;

/// The samples that set the usual time, and the number in a row that must then be far from it.
const WINDOW: usize = 16;

/// How far, as a factor.
const FAR: f64 = 1.5;

/// The recent times of a problem.
#[derive(Default)]
pub(crate) struct Drift {
    usual: Option<f64>,
    recent: VecDeque<f64>,
}

impl Drift {
    /// Adds a sample, and says whether the time has changed for good. If so, it starts afresh.
    pub fn add(&mut self, time: f64) -> bool {
        if self.recent.len() == WINDOW {
            self.recent.pop_front();
        }
        self.recent.push_back(time);
        if self.recent.len() < WINDOW {
            return false;
        }
        let usual = *self.usual.get_or_insert_with(|| {
            let mut sorted = Vec::from(self.recent.clone());
            sorted.sort_by(f64::total_cmp);
            sorted[WINDOW / 2]
        });
        let moved = self.recent.iter().all(|&time| time > usual * FAR)
            || self.recent.iter().all(|&time| time < usual / FAR);
        if moved {
            *self = Self::default();
        }
        moved
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn alarms(times: &[&[f64]]) -> Vec<usize> {
        let mut drift = Drift::default();
        times
            .concat()
            .into_iter()
            .enumerate()
            .filter(|&(_, time)| drift.add(time))
            .map(|(at, _)| at)
            .collect()
    }

    #[test]
    fn slow_samples_among_usual_ones_change_nothing() {
        assert_eq!(alarms(&[&[900.0], &[1.0; 30], &[900.0], &[1.0], &[3.0; 15], &[1.0], &[1.4; 40]]), [0; 0]);
    }

    #[test]
    fn a_lasting_change_is_told_once() {
        assert_eq!(alarms(&[&[1.0; 20], &[2.0; 100]]), [35]);
        assert_eq!(alarms(&[&[1.0; 20], &[0.5; 100]]), [35]);
    }
}
