//! Requests and memory handles of one comm.

use std::ops::{Index, IndexMut};

use super::{Handle, INDEX_BITS};

const MAX_ENTRIES: usize = 1 << INDEX_BITS;

/// Values that are found by handle. The last entry released is reused first: a comm with 8 requests in flight touches
/// only 8.
///
/// `MAX` is a power of two that no index reaches. With 256, finding an entry takes an instruction less.
pub struct Slab<T, const MAX: usize = MAX_ENTRIES> {
    entries: Vec<Entry<T>>,
    first_free: u64,
    next: Handle,
}

/// A value on a cache line of its own, which also makes finding one a shift.
#[repr(align(64))]
struct Entry<T> {
    /// Its handle or, while it is free, the index of the next free entry. That is never its own, so no handle can match
    /// it.
    handle: Handle,
    value: T,
}

impl<T: Default, const MAX: usize> Slab<T, MAX> {
    /// A slab with room for `MAX` entries, which never allocates again.
    pub fn fixed(first: Handle) -> Self {
        Self { entries: Vec::with_capacity(MAX), ..Self::growing(first) }
    }

    pub fn growing(first: Handle) -> Self {
        Self { entries: Vec::new(), first_free: end_of_free_list(first).0, next: first }
    }

    /// Makes room for this many entries in all.
    pub fn reserve(&mut self, entries: usize) {
        self.entries.reserve_exact(entries.saturating_sub(self.entries.len()));
    }

    /// Takes an entry, or `None` if the slab is full. The value is whatever its last user left.
    #[inline(always)]
    pub fn claim(&mut self) -> Option<(Handle, &mut T)> {
        self.prepare_vacant();
        self.vacant().map(Vacant::claim)
    }

    /// Sees that [`Self::vacant`] has an entry. False if the slab is full.
    #[inline(always)]
    pub fn prepare_vacant(&mut self) -> bool {
        (self.first_free as usize) < self.entries.len() || self.grow()
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) -> bool {
        let has_room = self.entries.len() < MAX.min(MAX_ENTRIES - 1);
        if has_room {
            self.first_free = self.entries.len() as u64;
            self.entries.push(Entry { handle: end_of_free_list(self.next), value: T::default() });
        }
        has_room
    }
}

/// Beyond every entry, and of another slot than `own`, so that no handle which leads to the slab equals it.
fn end_of_free_list(own: Handle) -> Handle {
    Handle(own.0 ^ MAX_ENTRIES as u64 | (MAX_ENTRIES as u64 - 1))
}

/// A free entry, which can be filled in before it is claimed.
pub struct Vacant<'a, T> {
    entry: &'a mut Entry<T>,
    index: u64,
    first_free: &'a mut u64,
    next: &'a mut Handle,
}

impl<'a, T> Vacant<'a, T> {
    #[inline(always)]
    pub fn index(&self) -> usize {
        self.index as usize
    }

    #[inline(always)]
    pub fn value(&mut self) -> &mut T {
        &mut self.entry.value
    }

    #[inline(always)]
    pub fn claim(self) -> (Handle, &'a mut T) {
        let handle = Handle(self.next.0 | self.index);
        *self.next = self.next.next_generation();
        *self.first_free = std::mem::replace(&mut self.entry.handle, handle).0;
        (handle, &mut self.entry.value)
    }
}

impl<T, const MAX: usize> Slab<T, MAX> {
    /// The entry that is claimed next, if it has been used before.
    #[inline(always)]
    pub fn vacant(&mut self) -> Option<Vacant<'_, T>> {
        let Self { entries, first_free, next, .. } = self;
        Some(Vacant { entry: entries.get_mut(*first_free as usize)?, index: *first_free, first_free, next })
    }

    #[inline(always)]
    pub fn get(&self, handle: Handle) -> Option<&T> {
        self.entries
            .get(handle.index() % MAX)
            .filter(|entry| entry.handle == handle)
            .map(|entry| &entry.value)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        let entry = self.entries.get_mut(handle.index() % MAX)?;
        (entry.handle == handle).then_some(&mut entry.value)
    }

    /// Releases an entry that is known to be claimed, if `finish` returns something.
    #[inline(always)]
    pub fn release_open_if<R>(&mut self, open: Handle, finish: impl FnOnce(&T) -> Option<R>) -> Option<R> {
        let entry = self.entries.get_mut(open.index() % MAX)?;
        debug_assert_eq!(entry.handle, open);
        let result = finish(&entry.value)?;
        entry.handle = Handle(std::mem::replace(&mut self.first_free, (open.index() % MAX) as u64));
        Some(result)
    }

    /// Frees an entry. False if the handle is stale.
    #[inline(always)]
    pub fn release(&mut self, handle: Handle) -> bool {
        self.get(handle).is_some() && self.release_open_if(handle, |_| Some(())).is_some()
    }

    pub fn in_use(&self) -> usize {
        self.iter().count()
    }

    /// The free entries, as their last users left them.
    pub fn released(&self) -> impl Iterator<Item = &T> {
        let free = self.entries.iter().enumerate().filter(|(index, entry)| entry.handle.index() != *index);
        free.map(|(_, entry)| &entry.value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Handle, &T)> {
        let claimed = self.entries.iter().enumerate().filter(|(index, entry)| entry.handle.index() == *index);
        claimed.map(|(_, entry)| (entry.handle, &entry.value))
    }
}

impl<T, const MAX: usize> Index<usize> for Slab<T, MAX> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: usize) -> &T {
        &self.entries.get(index).unwrap_or_else(|| no_such_entry()).value
    }
}

impl<T, const MAX: usize> IndexMut<usize> for Slab<T, MAX> {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut T {
        &mut self.entries.get_mut(index).unwrap_or_else(|| no_such_entry()).value
    }
}

/// Unlike a slice's own check, it takes no arguments that the data path would have to keep at hand.
#[cold]
#[inline(never)]
fn no_such_entry() -> ! {
    panic!("an index beyond its slab")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::handle::Kind;

    #[test]
    fn a_released_handle_stays_stale_when_its_entry_is_reused() {
        let mut slab = Slab::<u8, 2>::fixed(Handle::first(Kind::Send, 3));
        let old = slab.claim().unwrap().0;
        assert!(slab.release(old));
        let new = slab.claim().unwrap().0;
        assert_eq!((new.index(), new.slot()), (old.index(), 3));
        assert!(slab.get(old).is_none() && !slab.release(old));
        assert_eq!(slab.iter().map(|(handle, _)| handle).collect::<Vec<_>>(), [new]);
    }

    #[test]
    fn a_full_slab_refuses_and_small_integers_match_no_free_entry() {
        let mut slab = Slab::<u8, 4>::fixed(Handle::first(Kind::Send, 0));
        let handles: Vec<_> = std::iter::from_fn(|| slab.claim().map(|(handle, _)| handle)).collect();
        assert_eq!(handles.len(), 4);
        handles.iter().for_each(|&handle| assert!(slab.release(handle)));
        assert!([0, 1, 2, 3, 4, 5, u64::MAX].iter().all(|&junk| slab.get(Handle(junk)).is_none()));
        assert_eq!(slab.in_use(), 0);
    }
}
