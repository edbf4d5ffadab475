//! A list whose first item needs no look-up, since most wires have one lane.

use std::ops::{Index, IndexMut};

pub struct NonEmpty<T> {
    first: T,
    rest: Vec<T>,
}

impl<T> NonEmpty<T> {
    /// # Panics
    /// If there is no item.
    pub fn new(mut items: Vec<T>) -> Self {
        let first = items.remove(0);
        items.shrink_to_fit();
        Self { first, rest: items }
    }

    pub fn count(&self) -> usize {
        1 + self.rest.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        std::iter::once(&self.first).chain(&self.rest)
    }

    pub fn into_items(self) -> impl Iterator<Item = T> {
        std::iter::once(self.first).chain(self.rest)
    }
}

impl<T> Index<usize> for NonEmpty<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: usize) -> &T {
        if index == 0 { &self.first } else { &self.rest[index - 1] }
    }
}

impl<T> IndexMut<usize> for NonEmpty<T> {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut T {
        if index == 0 { &mut self.first } else { &mut self.rest[index - 1] }
    }
}
