//! Names for files that get mistaken for test results, with what to export instead.

use super::error::Cause;
use super::text;

const NARROW: &str = "narrow the results pattern so that it leaves this file out";
const EXPORT: &str = "export one of those, or narrow the results pattern";

/// An XML document, by its root element.
pub(super) fn xml(root: &str) -> Cause {
    let (kind, mend) = match root {
        "test-run" | "test-results" => ("NUnit's own XML", "run `dotnet test --logger trx`"),
        "assemblies" | "assembly" => ("xUnit.net's own XML", "run `dotnet test --logger trx`"),
        "robot" => ("Robot Framework's own XML", "run `robot --xunit FILE`"),
        "Site" => ("CTest's dashboard XML", "run `ctest --output-junit FILE`"),
        "testng-results" => ("TestNG's own XML", "use the files in `junitreports`"),
        "Catch" | "Catch2TestRun" => ("Catch2's own XML", "run it with `--reporter junit`"),
        "doctest" => ("doctest's own XML", "run it with `--reporters=junit`"),
        "TestLog" | "TestResult" => ("Boost.Test's own XML", "run it with `--log_format=JUNIT`"),
        "TestRun" => ("a <TestRun> of another kind, such as CppUnit's", EXPORT),
        "coverage" | "CoverageSession" | "report" => ("a coverage report", NARROW),
        "failsafe-summary" => ("Failsafe's summary", NARROW),
        "html" | "HTML" => ("an HTML page", NARROW),
        other => {
            return named(&format!("XML with the root <{}>", text::brief(other)), EXPORT);
        }
    };
    named(kind, mend)
}

/// A file that is neither XML nor TAP.
pub(super) fn plain(content: &str) -> Cause {
    if content.contains('\0') {
        named("binary data", "unpack it, or narrow the results pattern")
    } else if content.trim_start().starts_with('{') {
        named("JSON", EXPORT)
    } else if content.contains("\nFiles=") {
        named("prove's summary", "run `prove -v`")
    } else {
        named("plain text", EXPORT)
    }
}

fn named(kind: &str, mend: &'static str) -> Cause {
    let kind = kind.to_owned();
    Cause::Foreign { kind, mend }
}
