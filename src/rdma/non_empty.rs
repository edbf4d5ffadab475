//! A list whose first item needs no look-up, since most connections have one QP on one rail.

use std::ops::{Index, IndexMut};

#[repr(C)]
pub struct NonEmpty<T> {
    rest: Vec<T>,
    first: T,
}

impl<T> NonEmpty<T> {
    /// # Panics
    /// If there is no item.
    pub fn new(mut items: Vec<T>) -> Self {
        let first = items.remove(0);
        items.shrink_to_fit();
        Self { first, rest: items }
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        1 + self.rest.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        std::iter::once(&self.first).chain(&self.rest)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        std::iter::once(&mut self.first).chain(&mut self.rest)
    }

    pub fn into_items(self) -> impl Iterator<Item = T> {
        std::iter::once(self.first).chain(self.rest)
    }
}

impl<T> Index<usize> for NonEmpty<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: usize) -> &T {
        if index == 0 { &self.first } else { self.rest.get(index - 1).unwrap_or_else(|| out_of_range()) }
    }
}

impl<T> IndexMut<usize> for NonEmpty<T> {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut T {
        if index == 0 {
            &mut self.first
        } else {
            self.rest.get_mut(index - 1).unwrap_or_else(|| out_of_range())
        }
    }
}

/// Unlike a slice's own check, it takes no arguments that the caller would have to keep at hand.
#[cold]
#[inline(never)]
fn out_of_range() -> ! {
    panic!("no such QP or rail")
}
