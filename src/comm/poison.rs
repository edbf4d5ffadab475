//! A panic may leave a comm half changed, so the comm is never used again.

use super::Comm;

/// Runs `action` on a comm or its holder, and poisons the comm if that panics. Only unwinding pays for this.
#[inline(always)]
pub fn poison_on_panic<H: AsMut<Comm>, T>(holder: &mut H, action: impl FnOnce(&mut H) -> T) -> T {
    struct Unwinding<'a, H: AsMut<Comm>>(&'a mut H);
    impl<H: AsMut<Comm>> Drop for Unwinding<'_, H> {
        fn drop(&mut self) {
            self.0.as_mut().poison();
        }
    }
    let unwinding = Unwinding(holder);
    let result = action(unwinding.0);
    std::mem::forget(unwinding);
    result
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;
    use crate::error::Kind;
    use crate::handle::Handle;
    use crate::sys::thread::contain;
    use crate::transfer::Role;

    #[test]
    fn a_panic_fails_the_comm_and_wakes_its_session() {
        let mut comm = Comm::new(Role::Sender, 0, "connection 1".into(), false, Duration::ZERO);
        let wakes = |comm: &mut Comm| comm.tick(Instant::now(), Duration::ZERO, &Default::default()).wake;
        poison_on_panic(&mut comm, Comm::progress);
        assert!(comm.failure().is_none() && !wakes(&mut comm));

        assert!(contain::<()>(|| poison_on_panic(&mut comm, |_| panic!("on purpose"))).is_err());
        assert_eq!(comm.finish_test(Handle::NULL, |_, _| {}).unwrap_err().kind(), Kind::Internal);
        assert!(wakes(&mut comm));
    }
}
