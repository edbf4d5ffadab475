//! Running out of descriptors or lockable memory, at each point of a process's start.

use std::fs::File;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use softverbs_control::CallFault;

use crate::rig::*;

#[track_caller]
fn assert_advises(remedy: &str) {
    let warnings = keel_driver::log::warnings();
    assert!(warnings.iter().any(|warning| warning.contains(remedy)), "{warnings:#?}");
    keel_driver::log::take();
}

/// Runs `action` with 0, 1, 2... descriptors to spare, until it works.
fn with_few_descriptors<T>(mut action: impl FnMut() -> Result<T>) -> T {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, 256, hard).unwrap();
    let mut taken: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    assert_eq!(action().err().and_then(|error| error.code()), Some(Code::SYSTEM_ERROR));
    loop {
        assert_advises("`ulimit -n`");
        taken.pop().expect("it never works again");
        if let Ok(done) = action() {
            return done;
        }
    }
}

#[test]
fn init_and_listen_without_descriptors_name_the_limit_and_work_afterwards() {
    case().run_bare(|rig| {
        let table = Keel::load().table(rig.version);
        let net = with_few_descriptors(|| table.open());
        drop(with_few_descriptors(|| net.listen(0)));
        net.pair(0, 3)?.transfer(64, 1)?;
        net.finalize()
    });
}

#[test]
fn a_connection_without_lockable_memory_names_the_limit_and_works_afterwards() {
    case().run(|rig, net| {
        for verb in [Verb::RegMr, Verb::CreateCq, Verb::CreateQp] {
            rig.verbs.inject_call(CallFault {
                times: u64::MAX,
                errno: Some(libc::ENOMEM),
                ..CallFault::next(verb)
            });
            // Either end may be the first to return.
            let code = net.pair(0, 1).err().and_then(|error| error.code());
            assert!(matches!(code, Some(Code::SYSTEM_ERROR | Code::REMOTE_ERROR)), "{code:?}");
            assert_advises("`ulimit -l");
            rig.verbs.clear_faults();
            net.pair(0, 1)?.transfer(64, 1)?;
        }
        Ok(())
    });
}
