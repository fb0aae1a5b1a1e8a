//! An amount of dollars, as an invoice prints it.

/// Between groups of three digits.
const SEPARATORS: [char; 8] = [',', '.', ' ', '\u{a0}', '\u{202f}', '\'', '’', '_'];

pub fn invoice_usd(text: &str) -> Result<f64, String> {
    let bare = text
        .to_uppercase()
        .replace("USD", "")
        .replace("US$", "")
        .replace('$', "");
    let bare = bare.trim();
    if bare.is_empty() || bare.starts_with(',') {
        return Err(
            "its first digits are missing; a shell takes $1 for a variable, so leave out the $"
                .into(),
        );
    }
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    // Digits in groups of three, with one kind of separator.
    let grouped = |text: &str, separator: char| {
        let (first, rest) = text.split_once(separator)?;
        let is_first = (1..=3).contains(&first.len()) && !first.starts_with('0');
        let are_groups = rest.split(separator).all(|group| group.len() == 3);
        Some(text.replace(separator, "")).filter(|all| is_first && are_groups && is_digits(all))
    };
    let whole = |text: &str| SEPARATORS.iter().find_map(|&each| grouped(text, each));
    if let Some(thousands) = grouped(bare, '.').filter(|digits| digits.len() <= 6) {
        return Err(format!(
            "the point could mark thousands or decimals; write {thousands} or {bare}0"
        ));
    }
    let with_cents = || {
        let (dollars, cents) = bare.rsplit_once(['.', ','])?;
        let mark = &bare[dollars.len()..=dollars.len()];
        let is_clear = !dollars.contains(mark) && (mark == "." || cents.len() <= 2);
        is_clear.then(|| format!("{}.{cents}", whole(dollars).unwrap_or(dollars.into())))
    };
    let plain = whole(bare).or_else(with_cents).unwrap_or(bare.into());
    (plain.parse().ok())
        .filter(|usd| (0.0..1e18).contains(usd))
        .ok_or("must be 0 or more US dollars, such as 1440.50; convert any other currency".into())
}

#[cfg(test)]
mod tests {
    use super::invoice_usd as usd;

    #[test]
    fn an_amount_means_the_same_however_it_is_printed() {
        for (amount, texts) in [
            (
                1440.0,
                "1440|$1,440|1 440 usd|US$ 1,440.00|1.44e3|1_440|1440.",
            ),
            (
                1440.5,
                "1440.5|1440,50|1.440,50 $|USD 1'440.50|1\u{202f}440,5",
            ),
            (1_234_567.0, "1,234,567|1.234.567|1234567.000"),
            (0.125, "0.125|.125|$0.1250"),
        ] {
            for text in texts.split('|') {
                assert_eq!(usd(text), Ok(amount), "{text}");
            }
        }
    }

    #[test]
    fn a_doubtful_amount_is_refused_with_its_cause() {
        for (words, texts) in [
            ("write 1440 or 1.4400", "1.440|$1.440"),
            ("a shell takes", ",440.00|"),
            (
                "US dollars",
                "€1440|1440 EUR|CA$5|-5|nan|inf|1.4k|14,40,0|1440,500|1,440,50|1 44",
            ),
        ] {
            for text in texts.split('|') {
                assert!(
                    usd(text).is_err_and(|error| error.contains(words)),
                    "{text}"
                );
            }
        }
    }
}
