//! Walks over a directed graph, in linear time and without recursion: a ring may have any number of ranks.

/// The nodes that each node leads to.
pub type Successors = [Vec<usize>];

pub fn reversed(successors: &Successors) -> Vec<Vec<usize>> {
    let mut backwards = vec![Vec::new(); successors.len()];
    for (from, targets) in successors.iter().enumerate() {
        targets.iter().for_each(|&to| backwards[to].push(from));
    }
    backwards
}

/// The nodes not yet `seen` that `starts` lead to, nearest first, each with the node that led to it.
pub fn breadth_first(successors: &Successors, starts: &[usize], seen: &mut [bool]) -> Vec<(usize, usize)> {
    let mut visit = |node: usize| !std::mem::replace(&mut seen[node], true);
    let mut found: Vec<_> = starts.iter().filter(|&&node| visit(node)).map(|&node| (node, node)).collect();
    let mut next = 0;
    while let Some(&(from, _)) = found.get(next) {
        found.extend(successors[from].iter().filter(|&&to| visit(to)).map(|&to| (to, from)));
        next += 1;
    }
    found
}

/// A number for each of `count` nodes, which is the same for those that `links` join.
pub fn components(count: usize, links: impl Iterator<Item = [usize; 2]>) -> Vec<usize> {
    let (mut neighbours, mut seen, mut numbers) =
        (vec![Vec::new(); count], vec![false; count], vec![0; count]);
    for [one, other] in links {
        neighbours[one].push(other);
        neighbours[other].push(one);
    }
    for start in 0..count {
        breadth_first(&neighbours, &[start], &mut seen)
            .into_iter()
            .for_each(|(node, _)| numbers[node] = start);
    }
    numbers
}

/// The strongly connected components that `starts` lead to and that nothing leads out of, by Kosaraju's algorithm.
pub fn sink_components(successors: &Successors, starts: &[usize]) -> Vec<Vec<usize>> {
    let (mut reached, mut finished) = (vec![false; successors.len()], Vec::new());
    let mut stack = vec![(None, starts.iter())];
    while let Some((node, targets)) = stack.last_mut() {
        match targets.find(|&&to| !reached[to]) {
            Some(&to) => {
                reached[to] = true;
                stack.push((Some(to), successors[to].iter()));
            }
            None => {
                finished.extend(*node);
                stack.pop();
            }
        }
    }
    let (backwards, mut ends) = (reversed(successors), Vec::new());
    let mut placed: Vec<_> = reached.iter().map(|reached| !reached).collect();
    for node in finished.into_iter().rev() {
        let group: Vec<_> =
            breadth_first(&backwards, &[node], &mut placed).into_iter().map(|(node, _)| node).collect();
        // A group comes before all that it leads to.
        if !group.is_empty() && group.iter().flat_map(|&node| &successors[node]).all(|&to| placed[to]) {
            ends.push(group);
        }
    }
    ends
}
