#![no_main]

use softverbs_control::Topology;

libfuzzer_sys::fuzz_target!(
    init: {
        // The fabric lasts as long as the process.
        Box::leak(Box::new(Topology::infiniband(2).start())).enter();
    },
    |input: &[u8]| keel::fuzz::signals(input)
);
