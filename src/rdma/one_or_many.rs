//! A list that keeps a sole item in place, since most connections have one QP.

use std::ops::{Deref, DerefMut};

/// Its tag is so wide that the compiler marks an absent `QpSet` there too, in a cache line that is needed anyway.
#[repr(u64)]
pub enum OneOrMany<T> {
    One(T),
    Many(Box<[T]>),
}

impl<T> OneOrMany<T> {
    pub fn new(items: Vec<T>) -> Self {
        match <[T; 1]>::try_from(items) {
            Ok([only]) => Self::One(only),
            Err(items) => Self::Many(items.into()),
        }
    }

    #[inline(always)]
    pub fn first_mut(&mut self) -> &mut T {
        match self {
            Self::One(only) => only,
            Self::Many(items) => &mut items[0],
        }
    }

    pub fn into_items(self) -> impl Iterator<Item = T> {
        match self {
            Self::One(only) => vec![only].into_iter(),
            Self::Many(items) => items.into_vec().into_iter(),
        }
    }
}

impl<T> Deref for OneOrMany<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        match self {
            Self::One(only) => std::slice::from_ref(only),
            Self::Many(items) => items,
        }
    }
}

impl<T> DerefMut for OneOrMany<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::One(only) => std::slice::from_mut(only),
            Self::Many(items) => items,
        }
    }
}
