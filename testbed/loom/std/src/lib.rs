//! The standard library, with loom's atomics and pauses.

pub use std::*;

pub mod hint {
    pub use loom::hint::spin_loop;
}

pub mod thread {
    pub use loom::thread::yield_now;

    pub fn sleep(_: std::time::Duration) {
        yield_now();
    }
}

pub mod sync {
    pub use std::sync::*;

    pub mod atomic {
        pub use std::sync::atomic::Ordering;

        /// loom's atomics cannot be made in a constant, so these are made on first use. A model must use each
        /// before it starts a thread.
        macro_rules! lazy {
            ($name:ident $(<$parameter:ident>)?, $value:ty) => {
                pub struct $name$(<$parameter>)? {
                    first: std::sync::atomic::$name$(<$parameter>)?,
                    model: std::sync::OnceLock<loom::sync::atomic::$name$(<$parameter>)?>,
                }

                impl$(<$parameter>)? $name$(<$parameter>)? {
                    /// loom lets a plain store fall between the read and the write of another thread's exchange,
                    /// which no processor does. An exchange with the same ordering publishes as much.
                    pub fn store(&self, value: $value, ordering: Ordering) {
                        self.swap(value, ordering);
                    }

                    pub const fn new(first: $value) -> Self {
                        Self { first: std::sync::atomic::$name::new(first), model: std::sync::OnceLock::new() }
                    }
                }

                impl$(<$parameter>)? Default for $name$(<$parameter>)? {
                    fn default() -> Self {
                        Self::new(Default::default())
                    }
                }

                impl$(<$parameter>)? std::ops::Deref for $name$(<$parameter>)? {
                    type Target = loom::sync::atomic::$name$(<$parameter>)?;

                    fn deref(&self) -> &Self::Target {
                        self.model.get_or_init(|| Self::Target::new(self.first.load(Ordering::Relaxed)))
                    }
                }
            };
        }

        lazy!(AtomicU8, u8);
        lazy!(AtomicU32, u32);
        lazy!(AtomicPtr<T>, *mut T);
    }
}
