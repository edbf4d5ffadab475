//! Whether the job's NCCL would take Keel, and from which file.

use std::path::Path;

use super::finding::{Check, Finding, Level};
use crate::child::ChildRunner;
use crate::installation::{self, ALIASES};
use crate::nccl::loader::{KEEL, Loader, Search, Taken};
use crate::nccl::{Environment, Nccl, Release};

/// Gives Keel's file, if the job would take it.
pub fn check(
    nccl: &Nccl,
    environment: &Environment,
    runner: &ChildRunner,
    findings: &mut Vec<Finding>,
) -> Option<String> {
    let mut check = PluginCheck { nccl, environment, loader: Loader::new(runner) };
    let search = check.loader.search(nccl, environment);
    let file = if let Taken::Keel { file, table } = &search.taken {
        findings.push(Check::Plugin.ok(format!("{nccl} takes Keel from {file} (table v{table})")));
        findings
            .extend(search.passed_over.iter().map(|file| Check::Plugin.note(format!("before that, {file}"))));
        findings.extend(check.silent_fallback());
        findings.extend(check.lost_name(file));
        findings.extend(check.older_releases());
        Some(file.clone())
    } else {
        findings.push(check.failure(&search));
        None
    };
    let other = Nccl::new(nccl.flavor.other(), None);
    let search = check.loader.search(&other, &Environment::of(&other));
    findings.push(Check::Plugin.note(format!("{other}, which is not judged here, {}", outcome(&search))));
    file
}

struct PluginCheck<'a> {
    nccl: &'a Nccl,
    environment: &'a Environment,
    loader: Loader<'a>,
}

impl PluginCheck<'_> {
    fn failure(&mut self, search: &Search) -> Finding {
        let Self { nccl, environment, .. } = *self;
        let quote =
            |name| environment.get(name).map(|found| format!("{name}={:?} ({})", found.text, found.source));
        let list = quote("NCCL_NET_PLUGIN").unwrap_or("NCCL_NET_PLUGIN unset".into());
        let given: Vec<_> = [list].into_iter().chain(quote("NCCL_NET")).collect();
        let wanted = environment.text("NCCL_NET");
        let is_built_in = |name: &str| ["IB", "Socket"].iter().any(|own| own.eq_ignore_ascii_case(name));
        let consequence = match search.taken {
            Taken::Nothing if wanted.is_none_or(is_built_in) => ". The job would use a built-in transport",
            Taken::Nothing => ". The job would fail",
            _ => "",
        };
        let text = format!("with {}, {nccl} {}{consequence}", given.join(" and "), outcome(search));
        if matches!(search.taken, Taken::Crash(_)) {
            return Check::Plugin.fail(text, "reinstall or remove that file");
        }

        let mut steps = Vec::new();
        let as_listed = self.loader.search_for(nccl, environment.text("NCCL_NET_PLUGIN"), Some(KEEL));
        if !is_keel(&as_listed) {
            let by_suffix = self.loader.search_for(nccl, Some(KEEL), Some(KEEL));
            steps.extend((!is_keel(&by_suffix)).then(|| self.installation(&by_suffix)));
            if environment.text("NCCL_NET_PLUGIN") != Some(KEEL) {
                steps.push("set NCCL_NET_PLUGIN=keel".into());
            }
        }
        if wanted.map_or(is_keel(&as_listed), |wanted| !wanted.eq_ignore_ascii_case(KEEL)) {
            steps.push("set NCCL_NET=keel".into());
        }
        let mut remedy = steps.join(", and ");
        let is_exported = |name| environment.get(name).is_some_and(|variable| !variable.is_from_file());
        if !is_exported("NCCL_NET_PLUGIN")
            && !is_exported("NCCL_NET")
            && installation::plugin(nccl.flavor).is_some()
        {
            remedy = format!("start the job, and this check, with `keel run --`; or {remedy}");
        }
        Check::Plugin.fail(text, remedy)
    }

    /// How to make `NCCL_NET_PLUGIN=keel` work.
    fn installation(&self, by_suffix: &Search) -> String {
        let name = format!("lib{}-net-keel.so", self.nccl.flavor.stem());
        if !by_suffix.passed_over.is_empty() || !matches!(by_suffix.taken, Taken::Nothing) {
            return format!("replace or remove the file that is found in place of Keel's {name}");
        }
        match installation::plugin(self.nccl.flavor).as_deref().and_then(Path::parent) {
            Some(dir) => {
                format!("add {} to LD_LIBRARY_PATH (or to ld.so.conf, and run ldconfig)", dir.display())
            }
            None => format!(
                "install {name} in a directory of LD_LIBRARY_PATH (or of ld.so.conf, and run ldconfig)"
            ),
        }
    }

    fn silent_fallback(&self) -> Option<Finding> {
        self.environment.get("NCCL_NET").is_none().then(|| {
            let text =
                "NCCL_NET is unset, so a rank that cannot use Keel would silently take another transport";
            Check::Plugin.warn(text, "set NCCL_NET=keel, which makes that an error")
        })
    }

    /// Warns of the releases that forget `NCCL_NET_PLUGIN` when they unload the plugin, and then look for the default
    /// name.
    fn lost_name(&mut self, file: &str) -> Option<Finding> {
        let forgets = |release| (Release::UNLOADING..Release::PORTABLE).contains(&release);
        let level =
            self.nccl.release.map_or(Some(Level::Note), |it| forgets(it).then_some(Level::Warning))?;
        let flavor = self.nccl.flavor;
        let default_name = format!("lib{}-net.so", flavor.stem());
        if self.environment.is_on("NCCL_NET_PLUGIN_REF_COUNT") == Some(true)
            || installation::has_alias(file.as_ref(), flavor)
            || is_keel(&self.loader.search_for(self.nccl, None, None))
        {
            return None;
        }
        let text = format!(
            "{flavor} 2.28.3 to 2.29.7 loses Keel if a job destroys its last communicator and then makes another"
        );
        let remedy = format!(
            "set NCCL_NET_PLUGIN_REF_COUNT=1, or make {ALIASES}/{default_name} beside the plugin a link to it"
        );
        Some(Check::Plugin.advise(level, text, remedy))
    }

    /// With the release unknown, warns of the older ones that would not take Keel.
    fn older_releases(&mut self) -> Option<Finding> {
        let flavor = self.nccl.release.is_none().then_some(self.nccl.flavor)?;
        let (mut spans, mut last_outcome, mut continues) =
            (Vec::<(Release, Release)>::new(), String::new(), false);
        for (first, last) in Release::RULE_SPANS {
            let nccl = Nccl::new(flavor, Some(last));
            let search = self.loader.search(&nccl, &Environment::of(&nccl));
            let fails = !is_keel(&search);
            if fails {
                let first = spans.pop_if(|_| continues).map_or(first, |(first, _)| first);
                spans.push((first, last));
                last_outcome = format!("{last} {}", outcome(&search));
            }
            continues = fails;
        }
        let span = |(first, last): &(Release, Release)| {
            if first == last { first.to_string() } else { format!("{first} to {last}") }
        };
        let spans: Vec<_> = spans.iter().map(span).collect();
        let (spans, flag) = ((!spans.is_empty()).then(|| spans.join(" and "))?, flavor.stem());
        Some(Check::Plugin.warn(
            format!("{flavor} {spans} would not take Keel: {last_outcome}"),
            format!(
                "name the job's release with --{flag}; NCCL_NET_PLUGIN=keel in the environment suits them all"
            ),
        ))
    }
}

fn is_keel(search: &Search) -> bool {
    matches!(search.taken, Taken::Keel { .. })
}

/// The result of a search, as the rest of a sentence whose subject is NCCL.
fn outcome(search: &Search) -> String {
    match &search.taken {
        Taken::Keel { file, .. } => format!("takes Keel from {file}"),
        Taken::Other { file, name } => format!("takes another plugin, {name:?} from {file}"),
        Taken::Crash(what) => format!("would not survive {what}"),
        Taken::Nothing if !search.passed_over.is_empty() => {
            format!("takes no plugin: {}", search.passed_over.join("; "))
        }
        Taken::Nothing if search.absent.is_empty() => "looks for no plugin".into(),
        Taken::Nothing => {
            let names: Vec<_> = search.absent.iter().map(|name| format!("{name:?}")).collect();
            format!("finds no file {}", names.join(" or "))
        }
    }
}
