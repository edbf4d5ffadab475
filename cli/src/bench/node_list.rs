//! Slurm's lists of nodes.

/// Of all names together. It bounds what a list of a few bytes can ask for.
const MAX_BYTES: usize = 1 << 22;

/// The names in a list such as `rack[2-3]-gpu[07,09-12],login`, in its order. `None` if it is malformed or absurd.
pub fn expand(list: &str) -> Option<Vec<String>> {
    let (mut names, mut room, mut is_in_brackets) = (Vec::new(), MAX_BYTES, false);
    let is_separator = |character| {
        is_in_brackets = character == '[' || is_in_brackets && character != ']';
        !is_in_brackets && matches!(character, ',' | ' ')
    };
    for pattern in list.split(is_separator).filter(|pattern| !pattern.is_empty()) {
        let (mut begun, mut rest) = (vec![String::new()], pattern);
        while !rest.is_empty() {
            let (endings, after) = match rest.strip_prefix('[') {
                Some(inside) => {
                    inside.split_once(']').and_then(|(set, after)| Some((numbers(set)?, after)))?
                }
                None => {
                    let (text, after) = rest.split_at(rest.find('[').unwrap_or(rest.len()));
                    (vec![Some(text).filter(|text| !text.contains(']'))?.to_owned()], after)
                }
            };
            let mut longer = Vec::new();
            for name in
                begun.iter().flat_map(|start| endings.iter().map(move |ending| format!("{start}{ending}")))
            {
                room = room.checked_sub(name.len())?;
                longer.push(name);
            }
            (begun, rest) = (longer, after);
        }
        names.append(&mut begun);
    }
    Some(names)
}

/// `07,09-12`. A range's numbers are padded like its first.
fn numbers(set: &str) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in set.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, first, last) = (first.len(), first.parse::<u32>().ok()?, last.parse::<u32>().ok()?);
        let count = numbers.len() + last.checked_sub(first)? as usize;
        (width <= 20 && count < 1 << 16).then_some(())?;
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_gives_every_name_in_its_order() {
        for (list, names) in [
            ("a-1,b", "a-1 b"),
            ("n[9-10,2],n[099-100]-ib", "n9 n10 n2 n099-ib n100-ib"),
            ("rack[2-3]-gpu[07,09],x", "rack2-gpu07 rack2-gpu09 rack3-gpu07 rack3-gpu09 x"),
        ] {
            assert_eq!(expand(list).unwrap().join(" "), names);
        }
        for bad in ["n[1", "n1]", "n[]", "n[3-1]", "n[a]", "n[0-4000000000]", "n[0-9999][0-9999]"] {
            assert_eq!(expand(bad), None, "{bad}");
        }
    }
}
