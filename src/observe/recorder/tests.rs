use super::*;
use crate::observe::reader::{Part, Unreadable, read};

const RECORD: Record = Record { sequence: 0, size: 1, tag: 0, posted_ns: 1, done_ns: 2 };

fn part(dump: Dump) -> Part {
    read(&dump.into_bytes()).unwrap().remove(0)
}

fn count(part: &Part, kind: &str) -> usize {
    part.events.iter().filter(|event| event.kind == kind).count()
}

fn tick(number: u64) -> Event {
    Event::new(Class::Application, "tick").count("number", number)
}

#[test]
fn no_flood_evicts_another_class_and_every_drop_is_counted() {
    let recorder = Recorder::default();
    recorder.record(Event::fault("trouble", "a cable").session(3));
    (0..20_000).for_each(|_| recorder.record(Event::lifecycle("session_opened")));
    (0..5000).for_each(|number| recorder.record(tick(number).text("long", "é".repeat(5000))));
    let dump = part(recorder.fatal_dump());
    assert_eq!([count(&dump, "trouble"), count(&dump, "session_opened")], [1, 4096]);
    assert!((3000..4096).contains(&count(&dump, "tick")), "bounded by bytes, long before the count");
    assert_eq!([dump.dropped, recorder.dropped()], [25_001 - dump.events.len() as u64; 2]);
    assert!(dump.events.is_sorted_by_key(|event| event.time_ns));
    let [fault] = &recorder.recent_faults()[..] else { panic!("one fault was recorded") };
    assert_eq!((&*fault.kind, fault.session, &*fault.text), ("trouble", Some(3), "a cable"));
}

#[test]
fn drains_of_any_size_yield_each_event_once_and_rob_no_dump() {
    let recorder = Recorder::default();
    recorder.start_trace(0, false);
    (0..300).for_each(|number| recorder.record(tick(number)));
    let mut drained: Vec<Event> = Vec::new();
    for room in (0..2000).step_by(7).cycle() {
        match recorder.drain(room) {
            Drained::Nothing => break,
            Drained::NeedsRoom(least) => assert!(least > room),
            Drained::Text(text) => {
                assert!(text.len() <= room);
                drained.extend(read(&text).unwrap().remove(0).events);
            }
        }
    }
    assert!(
        drained.iter().map(|event| &event.fields).eq(&(0..300).map(|n| tick(n).fields).collect::<Vec<_>>())
    );
    assert_eq!(part(recorder.fatal_dump()).events, drained);
    assert_eq!(part(recorder.stop_trace(Vec::new).unwrap()).events, drained);
}

#[test]
fn requests_are_kept_only_in_a_trace_and_within_its_room() {
    let recorder = Recorder::default();
    recorder.record_requests(1, "sender", &[RECORD; 10], 5);
    assert_eq!((recorder.is_tracing(), recorder.dropped()), (false, 0));
    recorder.start_trace(1 << 20, false);
    (0..40).for_each(|_| recorder.record_requests(1, "sender", &[RECORD; 1000], 1));
    let mut rest = recorder.stop_trace(Vec::new).unwrap();
    let pieces: Vec<_> = std::iter::from_fn(|| (!rest.is_empty()).then(|| part(rest.take_piece()))).collect();
    let kept: usize =
        pieces.iter().flat_map(|piece| &piece.batches).map(|batch| batch.requests.records.len()).sum();
    assert!(pieces.len() > 1 && (32_000..=32_768).contains(&kept), "{kept}");
    let dropped: u64 = pieces.iter().map(|piece| piece.dropped).sum();
    assert_eq!([dropped, recorder.dropped()], [40_040 - kept as u64; 2]);
}

#[test]
fn a_dump_that_is_cut_anywhere_is_unreadable() {
    let recorder = Recorder::default();
    (0..3).for_each(|number| recorder.record(tick(number)));
    let bytes = recorder.fatal_dump().into_bytes();
    for len in 0..bytes.len() - 1 {
        let flaw = read(&bytes[..len]).unwrap_err();
        assert!(matches!(flaw, Unreadable::Damaged { .. }) || !bytes[..len].contains(&b'\n'), "{flaw}");
    }
    assert_eq!(read(&bytes.repeat(2)).unwrap().len(), 2);
}

#[test]
fn causes_outlast_their_effects_in_the_history_and_among_the_recent_faults() {
    let recorder = Recorder::default();
    for cause in [Event::fault("nic_down", "a cable"), Event::lifecycle("nic_up")] {
        recorder.record_as(cause, |_, _| Retention::Cause);
    }
    for number in 0..5000u64 {
        recorder.record_as(Event::fault("peer_died", number), State::note_burst);
        recorder.record(Event::lifecycle("path_changed"));
    }
    let dump = part(recorder.fatal_dump());
    assert_eq!(["nic_down", "nic_up", "peer_died"].map(|kind| count(&dump, kind)), [1, 1, 1 + 4096]);
    let recent: Vec<_> = recorder.recent_faults().into_iter().map(|fault| fault.text).collect();
    let newest = (4986..5000).map(|number| number.to_string());
    assert_eq!(recent, ["a cable", "0"].map(String::from).into_iter().chain(newest).collect::<Vec<_>>());
}
