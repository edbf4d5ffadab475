//! The heat map: one HTML file that fetches nothing. Its words are in the markup, and a script draws the cells.

use serde_json::{Value, json};

use super::link::Link;
use super::results::{Kind, Results};
use super::text::{finding, heading, notes, verdict, warnings};
use crate::output::{abridged, printable};
use crate::units::figure;

const MAX_LISTED: usize = 200;

pub fn render(results: &Results) -> String {
    let each = |tag: &str, lines: Vec<String>| -> String {
        let lines = abridged(lines, MAX_LISTED, "").into_iter();
        lines.map(|line| format!("<{tag}>{}</{tag}>\n", escape(line))).collect()
    };
    format!(
        r#"<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>keel bench: {health}</title>
<style>
{style}</style>
</head>
<body>
<h1>keel bench</h1>
<header>
{heading}</header>
<section class="verdict {class}">
{verdict}<ul>
{findings}</ul>
</section>
<nav id="controls" hidden>
<span>
<label><input type="radio" name="metric" value="bandwidth" checked> Bandwidth</label>
<label><input type="radio" name="metric" value="latency"> Latency</label>
</span>
<span id="legend"></span>
</nav>
<noscript>The map needs JavaScript.</noscript>
<main id="maps"></main>
<div id="tip" hidden></div>
<footer>
{notes}{warnings}</footer>
<script type="application/json" id="data">{data}</script>
<script>
{script}</script>
</body>
</html>
"#,
        health = if results.healthy { "healthy" } else { "not healthy" },
        class = if results.healthy { "good" } else { "bad" },
        style = include_str!("heat_map.css"),
        script = include_str!("heat_map.js"),
        heading = each("p", heading(results)),
        verdict = each("h2", vec![verdict(results)]),
        findings = each("li", results.outliers.iter().map(finding).collect()),
        notes = each("p", notes(results)),
        warnings = each("p", warnings(results)),
        // Without `<`, nothing in a string can end the element or begin a comment.
        data = data(results).to_string().replace('<', "\\u003c"),
    )
}

fn escape(text: String) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// The script's data. Each link is an array, not an object, since there may be a quarter of a million.
fn data(results: &Results) -> Value {
    let short = |value: Option<f64>| value.and_then(|value| figure(value).parse::<f64>().ok());
    let link = |link: &Link| {
        let ([a, b], gbps) = (&link.ends, |end: usize| short(link.gbps.map(|both| both[end])));
        let [nic_a, nic_b] = [a, b].map(|end| {
            results.ranks.get(end.rank)?.nics.iter().position(|nic| Some(&nic.name) == end.nic.as_ref())
        });
        let (latency, detail) = (short(link.latency_us), link.detail.as_ref().map(printable));
        let (rail, loopback, state) = (link.rail, u8::from(link.loopback), link.state);
        json!([a.rank, b.rank, rail, nic_a, nic_b, gbps(0), gbps(1), latency, loopback, state, detail])
    };
    let ranks = results.ranks.iter().map(|rank| {
        let nics: Vec<_> = rank.nics.iter().map(|nic| printable(&nic.name)).collect();
        json!({ "host": printable(&rank.host), "nics": nics })
    });
    let lone = results.outliers.iter().filter(|outlier| outlier.kind == Kind::Link);
    json!({
        "version": results.version,
        "allRails": results.all_rails,
        "standard": results.standard,
        "ranks": Vec::from_iter(ranks),
        "lone": Vec::from_iter(lone.flat_map(|outlier| &outlier.links)),
        "links": Vec::from_iter(results.links.iter().map(link)),
    })
}
