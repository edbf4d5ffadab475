//! Requests and memory handles of one comm.

use std::ops::{Index, IndexMut};

use super::{Handle, INDEX_BITS};

const END_OF_FREE_LIST: u64 = u64::MAX;

/// Values that are found by handle. The last entry released is reused first: a comm with 8 requests in flight touches
/// only 8.
pub struct Slab<T> {
    entries: Vec<Entry<T>>,
    first_free: u64,
    limit: usize,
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

impl<T: Default> Slab<T> {
    /// A slab of at most `limit` entries, which never allocates again.
    pub fn fixed(first: Handle, limit: usize) -> Self {
        Self { entries: Vec::with_capacity(limit), limit, ..Self::growing(first) }
    }

    pub fn growing(first: Handle) -> Self {
        let limit = (1 << INDEX_BITS) - 1;
        Self { entries: Vec::new(), first_free: END_OF_FREE_LIST, limit, next: first }
    }

    /// Makes room for this many entries in all.
    pub fn reserve(&mut self, entries: usize) {
        self.entries.reserve_exact(entries.saturating_sub(self.entries.len()));
    }

    /// Takes an entry, or `None` if the slab is full. The value is whatever its last user left.
    pub fn claim(&mut self) -> Option<(Handle, &mut T)> {
        if self.first_free == END_OF_FREE_LIST && self.entries.len() < self.limit {
            self.first_free = self.entries.len() as u64;
            self.entries.push(Entry { handle: Handle(END_OF_FREE_LIST), value: T::default() });
        }
        self.reclaim()
    }

    /// Claims only an entry that has been used before.
    #[inline(always)]
    pub fn reclaim(&mut self) -> Option<(Handle, &mut T)> {
        let entry = self.entries.get_mut(self.first_free as usize)?;
        let handle = Handle(self.next.0 | self.first_free);
        self.next = self.next.next_generation();
        self.first_free = entry.handle.0;
        entry.handle = handle;
        Some((handle, &mut entry.value))
    }
}

impl<T> Slab<T> {
    #[inline(always)]
    pub fn can_reclaim(&self) -> bool {
        (self.first_free as usize) < self.entries.len()
    }

    #[inline(always)]
    pub fn get(&self, handle: Handle) -> Option<&T> {
        self.entries.get(handle.index()).filter(|entry| entry.handle == handle).map(|entry| &entry.value)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        let entry = self.entries.get_mut(handle.index())?;
        (entry.handle == handle).then_some(&mut entry.value)
    }

    /// Releases the entry if `finish` returns something. The outer `None` is for a stale handle.
    #[inline(always)]
    pub fn release_if<R>(
        &mut self,
        handle: Handle,
        finish: impl FnOnce(&T) -> Option<R>,
    ) -> Option<Option<R>> {
        let entry = self.entries.get_mut(handle.index()).filter(|entry| entry.handle == handle)?;
        let result = finish(&entry.value);
        if result.is_some() {
            entry.handle = Handle(std::mem::replace(&mut self.first_free, handle.index() as u64));
        }
        Some(result)
    }

    /// Frees an entry. False if the handle is stale.
    pub fn release(&mut self, handle: Handle) -> bool {
        self.release_if(handle, |_| Some(())).is_some()
    }

    pub fn in_use(&self) -> usize {
        self.iter().count()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Handle, &T)> {
        let claimed = self.entries.iter().enumerate().filter(|(index, entry)| entry.handle.index() == *index);
        claimed.map(|(_, entry)| (entry.handle, &entry.value))
    }
}

impl<T> Index<usize> for Slab<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: usize) -> &T {
        &self.entries.get(index).unwrap_or_else(|| no_such_entry()).value
    }
}

impl<T> IndexMut<usize> for Slab<T> {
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
        let mut slab = Slab::<u8>::fixed(Handle::first(Kind::Send, 3), 2);
        let old = slab.claim().unwrap().0;
        assert!(slab.release(old));
        let new = slab.claim().unwrap().0;
        assert_eq!((new.index(), new.slot()), (old.index(), 3));
        assert!(slab.get(old).is_none() && !slab.release(old));
        assert_eq!(slab.iter().map(|(handle, _)| handle).collect::<Vec<_>>(), [new]);
    }

    #[test]
    fn a_full_slab_refuses_and_small_integers_match_no_free_entry() {
        let mut slab = Slab::<u8>::fixed(Handle::first(Kind::Send, 0), 3);
        let handles: Vec<_> = std::iter::from_fn(|| slab.claim().map(|(handle, _)| handle)).collect();
        assert_eq!(handles.len(), 3);
        handles.iter().for_each(|&handle| assert!(slab.release(handle)));
        assert!([0, 1, 2, u64::MAX].iter().all(|&junk| slab.get(Handle(junk)).is_none()));
        assert_eq!(slab.in_use(), 0);
    }
}
