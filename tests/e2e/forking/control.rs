//! The syntax of `ctl`, and `wait`, `pause` and `resume`.

use super::support::{AT_GATE, begin, make_gate, open_gate};
use crate::harness::{NO_BOUNDS, assert_contains, errno, eventually, tiny};

#[test]
fn untidy_commands_work_and_settings_read_back() {
    let sandbox = tiny().fork();
    sandbox.ctl("\u{feff}# set up\r\n\r\n  TIMEOUT   10m\r\ncd /etc\nenv A=b  #c\nUser nobody\nwait");
    assert_eq!(sandbox.state(), "running");
    let settings = sandbox.read("ctl");
    assert_eq!(settings, format!("timeout 600s\ncd /etc\nuser nobody\nenv A=b  #c\n{NO_BOUNDS}"));
    sandbox.ctl(&settings);
    assert_eq!(sandbox.read("ctl"), settings);
    assert_eq!(sandbox.exec(r#"echo "$A" $PWD $(id -un)"#), "b  #c /etc nobody\n");
    assert!(!sandbox.read("info").contains("#c"));
}

#[test]
fn the_first_bad_command_stops_the_rest_and_is_explained() {
    let sandbox = tiny().fork();
    for (line, cause) in [
        ("frok 3", "the verbs are"),
        ("fork", "fork N [PREFIX]"),
        ("fork -1", "whole number"),
        ("fork 2 ../", "../"),
        ("timeout soon", "not a duration"),
        ("kill LOUDLY", "not a signal"),
        ("pause now", "wrong arguments"),
        ("compact", "a snapshot's ctl"),
    ] {
        assert_eq!(
            errno(sandbox.try_ctl(&format!("timeout 5\n{line}\ntimeout 6\n"))),
            libc::EINVAL,
            "{line}"
        );
        let error = sandbox.last_error();
        assert!(error.starts_with(line), "{error}");
        assert_contains(&error, cause);
        assert_eq!(sandbox.read("ctl"), format!("timeout 5s\n{NO_BOUNDS}"));
    }
    assert_eq!(sandbox.list("children"), [""; 0]);

    (0..120).for_each(|nth| drop(sandbox.try_ctl(&format!("verb{nth}"))));
    let errors = sandbox.read("error");
    assert!(errors.lines().count() == 100 && errors.starts_with("verb20: "), "{errors}");

    tiny().ctl("wait");
    assert_eq!(errno(tiny().try_ctl("pause")), libc::EINVAL);
}

#[test]
fn a_paused_sandbox_keeps_its_jobs_for_later() {
    let sandbox = tiny().fork();
    sandbox.ctl("pause\npause");
    assert_eq!(sandbox.state(), "paused");
    assert_eq!(errno(sandbox.try_ctl("wait")), libc::EBUSY);
    sandbox.write("exec", "echo later");
    assert_ne!(sandbox.job("1").state(), "running");
    sandbox.ctl("resume\nresume\nwait");
    assert_eq!(sandbox.answer(), "later\n");
}

#[test]
fn a_paused_vmm_stops_waking() {
    // Just after a start, the guest is often halted with a timer about to go off.
    for _ in 0..8 {
        let sandbox = tiny().fork();
        let status = format!("/proc/{}/status", sandbox.pid());
        sandbox.ctl("pause");
        let wakings = || {
            let text = std::fs::read_to_string(&status).unwrap();
            text.lines().find(|line| line.starts_with("voluntary_ctxt_switches")).unwrap().to_owned()
        };
        eventually("it sleeps", || {
            let before = wakings();
            std::thread::sleep(std::time::Duration::from_millis(100));
            wakings() == before
        });
    }
}

#[test]
fn output_is_exact_through_repeated_pauses() {
    let sandbox = tiny().fork();
    make_gate(&sandbox);
    let script = format!("({AT_GATE}; touch /stop) & i=0; until [ -e /stop ]; do echo $((i += 1)); done");
    begin(&sandbox, "exec", &script);
    for round in 0..8 {
        sandbox.ctl("pause\nresume");
        if round % 3 == 0 {
            sandbox.new_job(&format!("round{round}")).exec("true");
        }
    }
    open_gate(&sandbox);
    assert!(sandbox.answer().lines().zip(1..).all(|(line, nth)| line == nth.to_string()));
}
