//! A map from ranges that answers "which one contains this?" with a single look-up.

use std::collections::BTreeMap;
use std::ops::Range;

pub(super) struct RangeMap<T> {
    /// Every range, by start and end.
    all: BTreeMap<(usize, usize), T>,
    /// The ends and values, by start, of those ranges that no other contains. Their ends rise with their starts,
    /// so the last one to start at or before an address is the one that reaches farthest.
    outermost: BTreeMap<usize, (usize, T)>,
}

impl<T> Default for RangeMap<T> {
    fn default() -> Self {
        Self { all: BTreeMap::new(), outermost: BTreeMap::new() }
    }
}

impl<T: Clone> RangeMap<T> {
    #[inline]
    pub fn containing(&self, range: &Range<usize>) -> Option<&T> {
        let (_, (end, value)) = self.outermost.range(..=range.start).next_back()?;
        (range.end <= *end).then_some(value)
    }

    /// Adds a range, which must not be in the map already.
    pub fn insert(&mut self, range: Range<usize>, value: T) {
        self.all.insert((range.start, range.end), value.clone());
        self.add_if_outermost(range, value);
    }

    pub fn remove(&mut self, range: &Range<usize>) {
        self.all.remove(&(range.start, range.end));
        if self.outermost.get(&range.start).is_none_or(|(end, _)| *end != range.end) {
            return;
        }
        self.outermost.remove(&range.start);
        // From the next outermost range on, that one contains whatever the removed one did.
        let limit = self.outermost.range(range.start..).next().map_or(usize::MAX, |(start, _)| *start);
        let hidden = self.all.range((range.start, 0)..(limit, 0));
        let hidden: Vec<_> = hidden.map(|(&(start, end), value)| (start..end, value.clone())).collect();
        for (range, value) in hidden {
            self.add_if_outermost(range, value);
        }
    }

    fn add_if_outermost(&mut self, range: Range<usize>, value: T) {
        if self.containing(&range).is_some() {
            return;
        }
        while let Some((&start, &(end, _))) = self.outermost.range(range.start..).next()
            && end <= range.end
        {
            self.outermost.remove(&start);
        }
        self.outermost.insert(range.start, (range.end, value));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SPACE: usize = 12;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn agrees_with_a_linear_search(steps in prop::collection::vec((0..SPACE, 1..SPACE, any::<bool>()), 1..60)) {
            let mut ranges = RangeMap::default();
            let mut model: Vec<Range<usize>> = Vec::new();
            for (start, len, removing) in steps {
                let range = start..start + len;
                if removing && !model.is_empty() {
                    ranges.remove(&model.swap_remove(start % model.len()));
                } else if !model.contains(&range) {
                    ranges.insert(range.clone(), range.clone());
                    model.push(range);
                }
                for wanted in (0..SPACE).flat_map(|start| (1..SPACE).map(move |len| start..start + len)) {
                    let fits = |range: &Range<usize>| range.start <= wanted.start && wanted.end <= range.end;
                    match ranges.containing(&wanted) {
                        Some(found) => prop_assert!(fits(found) && model.contains(found)),
                        None => prop_assert!(!model.iter().any(fits)),
                    }
                }
            }
        }
    }
}
