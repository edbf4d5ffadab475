//! Walks over a directed graph, in linear time and without recursion: a ring may have any number of ranks.

/// The nodes that each node leads to.
pub type Edges = [Vec<usize>];

pub fn reversed(edges: &Edges) -> Vec<Vec<usize>> {
    let mut backwards = vec![Vec::new(); edges.len()];
    for (from, targets) in edges.iter().enumerate() {
        targets.iter().for_each(|&to| backwards[to].push(from));
    }
    backwards
}

/// The nodes not yet `seen` that `starts` lead to, nearest first, each with the node that led to it.
pub fn spread(edges: &Edges, starts: &[usize], seen: &mut [bool]) -> Vec<(usize, usize)> {
    let mut claim = |node: usize| !std::mem::replace(&mut seen[node], true);
    let mut found: Vec<_> = starts.iter().filter(|&&node| claim(node)).map(|&node| (node, node)).collect();
    let mut next = 0;
    while let Some(&(from, _)) = found.get(next) {
        found.extend(edges[from].iter().filter(|&&to| claim(to)).map(|&to| (to, from)));
        next += 1;
    }
    found
}

/// Where the ways from `starts` end: single nodes, and cycles that nothing leads out of. By Kosaraju's algorithm.
pub fn dead_ends(edges: &Edges, starts: &[usize]) -> Vec<Vec<usize>> {
    let (mut reached, mut finished) = (vec![false; edges.len()], Vec::new());
    let mut stack = vec![(None, starts.iter())];
    while let Some((node, targets)) = stack.last_mut() {
        match targets.find(|&&to| !reached[to]) {
            Some(&to) => {
                reached[to] = true;
                stack.push((Some(to), edges[to].iter()));
            }
            None => {
                finished.extend(*node);
                stack.pop();
            }
        }
    }
    let (backwards, mut ends) = (reversed(edges), Vec::new());
    let mut placed: Vec<_> = reached.iter().map(|reached| !reached).collect();
    for node in finished.into_iter().rev() {
        let group: Vec<_> =
            spread(&backwards, &[node], &mut placed).into_iter().map(|(node, _)| node).collect();
        // A group comes before all that it leads to.
        if !group.is_empty() && group.iter().flat_map(|&node| &edges[node]).all(|&to| placed[to]) {
            ends.push(group);
        }
    }
    ends
}
