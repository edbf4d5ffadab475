//! The cases. After each, the runner ends the streams and checks both processes for leaks.

mod finding;
mod hosts;
mod limits;
pub mod recovering;

use keel_rig::fabric::Backend;

use crate::scenario::{Scenario, Setup};

type Body = Box<dyn Fn(&mut Scenario) + Sync>;

pub struct Case {
    pub name: String,
    pub setup: Setup,
    pub run: Body,
    /// It records a pause for the benchmark.
    pub is_timed: bool,
    /// The other back end cannot show it.
    only_on: Option<Backend>,
}

impl Case {
    pub fn new(name: impl Into<String>, setup: Setup, run: impl Fn(&mut Scenario) + Sync + 'static) -> Self {
        Self { name: name.into(), setup, run: Box::new(run), is_timed: false, only_on: None }
    }

    pub fn runs_on(&self, backend: Backend) -> bool {
        self.only_on.is_none_or(|only| only == backend)
    }

    fn timed(self) -> Self {
        Self { is_timed: true, ..self }
    }

    fn only_on(self, backend: Backend) -> Self {
        Self { only_on: Some(backend), ..self }
    }
}

pub fn matching(filters: &[String]) -> Vec<Case> {
    let groups = [
        ("limits", limits::cases()),
        ("finding", finding::cases()),
        ("recovering", recovering::cases()),
        ("hosts", hosts::cases()),
    ];
    let named = |(group, cases): (&'static str, Vec<Case>)| {
        cases.into_iter().map(move |case| Case { name: format!("{group}::{}", case.name), ..case })
    };
    let mut cases: Vec<_> = groups.into_iter().flat_map(named).collect();
    cases.retain(|case| filters.is_empty() || filters.iter().any(|filter| case.name.contains(filter)));
    cases
}
