//! Tests on real VMs and containers, through the command line and the API. They need the
//! daemons and networks of `scripts/sandbox`, so run them with `scripts/test`.

/// Makes a test of a function for each way of running benches that is named. Those after `also`
/// try little that other tests don't, so they run only with `scripts/test --all`.
macro_rules! on {
    ($test:ident: $($flavour:ident),+ $(; also $($further:ident),+)?) => {
        mod $test {
            $(
                #[test]
                #[expect(non_snake_case)]
                fn $flavour() {
                    super::$test(crate::yard::Flavour::$flavour)
                }
            )+
            $($(
                #[test]
                #[ignore = "scripts/test --all"]
                #[expect(non_snake_case)]
                fn $further() {
                    super::$test(crate::yard::Flavour::$further)
                }
            )+)?
        }
    };
}

mod ahead;
mod ansible;
mod api;
mod backups;
mod bad_input;
mod browser;
mod ci;
mod cluster;
mod commands;
mod commits;
mod contract;
mod crashes;
mod debian;
mod faults;
mod git_host;
mod gitea;
mod groups;
mod history;
mod hosts;
mod http;
mod isolation;
mod jobs;
mod kubernetes;
mod layers;
mod leases;
mod limits;
mod load;
mod metrics;
mod monitors;
mod notifications;
mod packages;
mod pages;
mod people;
mod personal;
mod postgres;
mod power;
mod publisher;
mod recipes;
mod refs;
mod reliability;
mod retention;
mod rollouts;
mod runs;
mod s3;
mod server;
mod servers;
mod shards;
mod sharing;
mod shipping;
mod signing_in;
mod smtp;
mod soak;
mod ssh;
mod storage;
mod support;
mod toolbox;
mod traffic;
mod witness;
mod yard;
