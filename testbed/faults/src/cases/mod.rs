//! The cases. After each, the runner ends the streams and checks the processes for leaks.

mod finding;
mod hgx;
mod hosts;
mod limits;
pub mod recovering;
mod routes;
mod scale;
mod spreading;
mod staging;

use keel_rig::fabric::Backend;

pub use self::routes::Draws;
pub use self::scale::Size;
use crate::bulk::{self, Bulk};
use crate::collectives::{self, Collectives};
use crate::full_hosts::{self, FullHosts};
use crate::scenario::{Scenario, Setup};
use crate::star::{self, Star};

pub type Steps<J> = Box<dyn Fn(&mut J) + Sync>;

/// A kind of job, how it is set up, and what is done to it.
pub enum Body {
    Pair(Setup, Steps<Scenario>),
    Star(star::Setup, Steps<Star>),
    Collectives(collectives::Setup, Steps<Collectives>),
    FullHosts(full_hosts::Setup, Steps<FullHosts>),
    Bulk(bulk::Setup, Steps<Bulk>),
}

pub struct Case {
    pub name: String,
    pub body: Body,
    pub is_test: bool,
    /// It is tested only with `--all`.
    pub is_slow: bool,
    /// It counts probes, of which a starved host makes more.
    pub runs_alone: bool,
    /// It records a figure for the benchmark.
    pub is_timed: bool,
    /// The other back end cannot show it.
    only_on: Option<Backend>,
}

impl Case {
    pub fn new(name: impl Into<String>, setup: Setup, run: impl Fn(&mut Scenario) + Sync + 'static) -> Self {
        Self::of(name.into(), Body::Pair(setup, Box::new(run)))
    }

    pub fn star(name: String, setup: star::Setup, run: impl Fn(&mut Star) + Sync + 'static) -> Self {
        Self::of(name, Body::Star(setup, Box::new(run)))
    }

    pub fn collectives(
        name: String,
        setup: collectives::Setup,
        run: impl Fn(&mut Collectives) + Sync + 'static,
    ) -> Self {
        Self::of(name, Body::Collectives(setup, Box::new(run))).only_on(Backend::Softverbs)
    }

    pub fn full_hosts(
        name: String,
        setup: full_hosts::Setup,
        run: impl Fn(&mut FullHosts) + Sync + 'static,
    ) -> Self {
        Self::of(name, Body::FullHosts(setup, Box::new(run))).only_on(Backend::Softverbs)
    }

    pub fn bulk(
        name: impl Into<String>,
        setup: bulk::Setup,
        run: impl Fn(&mut Bulk) + Sync + 'static,
    ) -> Self {
        Self::of(name.into(), Body::Bulk(setup, Box::new(run)))
    }

    fn of(name: String, body: Body) -> Self {
        Self { name, body, is_test: true, is_slow: false, runs_alone: false, is_timed: false, only_on: None }
    }

    pub fn runs_on(&self, backend: Backend) -> bool {
        self.only_on.is_none_or(|only| only == backend)
    }

    fn alone(self) -> Self {
        Self { runs_alone: true, ..self }
    }

    fn timed(self) -> Self {
        Self { is_timed: true, ..self }
    }

    fn only_timed(self) -> Self {
        Self { is_test: false, ..self.timed() }
    }

    fn only_on(self, backend: Backend) -> Self {
        Self { only_on: Some(backend), ..self }
    }
}

pub fn matching(filters: &[String], size: Size, draws: Draws) -> Vec<Case> {
    let groups = [
        ("hgx", hgx::cases()),
        ("limits", limits::cases()),
        ("finding", finding::cases()),
        ("recovering", recovering::cases()),
        ("hosts", hosts::cases()),
        ("routes", routes::cases(draws)),
        ("scale", scale::cases(size)),
        ("spreading", spreading::cases()),
        ("staging", staging::cases()),
    ];
    let named = |(group, cases): (&'static str, Vec<Case>)| {
        cases.into_iter().map(move |case| Case { name: format!("{group}::{}", case.name), ..case })
    };
    let mut cases: Vec<_> = groups.into_iter().flat_map(named).collect();
    cases.retain(|case| filters.is_empty() || filters.iter().any(|filter| case.name.contains(filter)));
    cases
}
