//! `bake --dockerfile`.

use super::support::*;
use crate::surviving::support::private_host;

/// The snapshot, and what the build said.
#[track_caller]
fn bake(project: &Project, options: &str) -> (Dir, String) {
    let tag = unique("built");
    let said = project.sh(&format!("forkd bake {tag} --dockerfile Dockerfile {options} 2>&1"));
    (project.host.tag(&tag).owned(), said)
}

fn on_tiny(instructions: &str) -> String {
    format!("FROM {}\n{instructions}", tiny().name())
}

fn steps_built(said: &str) -> Vec<&str> {
    said.lines().filter_map(|line| line.split_once("Building: ")).map(|(_, step)| step).collect()
}

const EVERY_INSTRUCTION: &str = r#"
ARG BASE
FROM $BASE AS tools
RUN mkdir -p /out/sub && echo tool >/out/tool && chown 7:8 /out/tool && chmod 4755 /out/tool && ln -s tool /out/link

FROM oci:absent:unused AS unused

FROM ${BASE} AS app
ARG GREETING=hello
ENV A="$GREETING world" B=two\ words
WORKDIR /srv
WORKDIR app
COPY --from=tools /out /opt/
COPY --chown=nobody:nogroup --chmod=640 src/*.txt conf/
COPY src/ all
ADD bundle.tar.gz /unpacked/
COPY <<EOF /etc/note
$A
EOF
RUN <<'EOF'
echo "$GREETING $PWD" >ran
sleep 1000 &
EOF
RUN --mount=type=bind,source=src,target=/src --mount=type=tmpfs,target=/scratch \
    ! pidof sleep && cat /src/a.txt >bound && touch /scratch/x && ! touch /src/x
LABEL a=b
EXPOSE 80
VOLUME /data
USER nobody
CMD ["false"]

FROM app
RUN false
"#;

#[test]
fn each_instruction_does_what_docker_says() {
    let project = Project::new(&[
        ("Dockerfile", &format!("\u{feff}{}", EVERY_INSTRUCTION.replace('\n', "\r\n"))),
        (".dockerignore", "\u{feff}**/*.log\r\n\r\n!src/kept.log\r\n"),
        ("src/a.txt", "a\n"),
        ("src/ignored.log", ""),
        ("src/kept.log", ""),
    ]);
    project.sh("chmod 755 src/a.txt; chmod 600 src/kept.log; tar -czf bundle.tar.gz --owner=5 --group=6 -C src a.txt");
    let (built, said) = bake(&project, "--target App --build-arg BASE=$TINY --build-arg GREETING=hi");
    assert_contains(&said, "CMD and ENTRYPOINT are not run");
    let child = built.fork();
    assert_eq!(
        child.exec(r#"echo "$(id -un) $PWD $A|$B|${GREETING-unset}""#),
        "nobody /srv/app hi world|two words|unset\n"
    );
    assert_eq!(child.exec("cat ran bound /etc/note /opt/link"), "hi /srv/app\na\nhi world\ntool\n");
    assert_eq!(
        child.exec("stat -c '%n %a %u:%g' /opt/tool conf conf/* all/* /unpacked/* /data"),
        "/opt/tool 4755 7:8\nconf 755 65534:65534\nconf/a.txt 640 65534:65534\nall/a.txt 755 0:0\n\
         all/kept.log 600 0:0\n/unpacked/a.txt 755 5:6\n/data 755 0:0\n"
    );
    child.exec("! pidof sleep && test ! -e /src -a ! -e /scratch -a ! -e /out");
}

#[test]
fn only_the_steps_whose_inputs_changed_run_again() {
    let first = format!("RUN echo {} >/first\n", unique("run"));
    let file = |last: &str| on_tiny(&format!("{first}COPY input /\nARG N=1\nRUN {last} /input >/last\n"));
    let project = Project::new(&[("Dockerfile", &file("cat")), ("input", "one\n")]);
    assert_eq!(steps_built(&bake(&project, "").1).len(), 4);
    project.sh("touch -d yesterday input; echo other >unrelated");
    assert_eq!(steps_built(&bake(&project, "").1), [""; 0]);
    project.write("Dockerfile", &file("rev"));
    assert_eq!(steps_built(&bake(&project, "").1), ["RUN rev /input >/last", "the settings for jobs"]);
    assert_eq!(steps_built(&bake(&project, "--build-arg N=2").1).len(), 2);
    project.write("input", "two\n");
    let (built, said) = bake(&project, "");
    assert_eq!(steps_built(&said)[0], "COPY input /");
    assert_eq!(built.fork().exec("cat /last"), "owt\n");
    assert!(!project.sh("forkd ls").contains("_step-") && project.sh("forkd ls --all").contains("_step-"));
    assert!(!project.sh("ls -a $FORKD_ROOT").contains("_step-"));
    assert!(!project.refuse("forkd run olny true").contains("_step-"));
    assert_contains(&project.sh("cat $FORKD_ROOT/.cache"), built.info()["parent"].as_str().unwrap());
}

#[test]
fn a_failed_step_shows_its_output_and_leaves_a_snapshot() {
    let project =
        Project::new(&[("Dockerfile", &on_tiny("ENV V=set\nRUN echo clue >/clue; echo oh''no; exit 3"))]);
    let tag = unique("broken");
    let said = project.refuse(&format!("forkd bake {tag} --dockerfile ."));
    let failed = project.host.tag(&format!("{tag}-failed")).owned();
    ["ohno", "line 3 ", "status 3", failed.name()].iter().for_each(|part| assert_contains(&said, part));
    assert_eq!(failed.fork().exec("echo $V $(cat /clue)"), "set clue\n");
    assert!(!project.host.tag(&tag).path.exists());
}

#[test]
fn mistakes_are_refused_with_their_line_before_any_work() {
    let project = Project::new(&[("a", "")]);
    for (instruction, cause) in [
        ("COPY absent /", "absent"),
        ("COPY --exclude=x a /", "--exclude"),
        ("RUN --mount=type=ssh true", "ssh"),
        ("RUN --mount=type=secret,id=key,required true", "--secret id=key"),
        ("ADD https://127.0.0.1/x.git /", "Git"),
        ("COPY --chmod=u+x a /", "octal"),
        ("FORM a", "line 3"),
    ] {
        project.write("Dockerfile", &on_tiny(&format!("RUN echo never\n{instruction}\n")));
        let said = project.refuse("forkd bake never --dockerfile Dockerfile");
        ["line 3 ", cause].iter().for_each(|part| assert_contains(&said, part));
        assert!(steps_built(&said).is_empty(), "{said}");
    }
    // A link in the context leads nowhere outside it.
    project.sh("ln -s /etc outside");
    project.write("Dockerfile", &on_tiny("COPY outside/passwd /stolen"));
    assert_contains(&project.refuse("forkd bake never --dockerfile Dockerfile"), "outside/passwd");
}

#[test]
fn a_secret_is_in_no_layer() {
    let (host, secret) = (private_host(), "a9f1-the-secret-of-this-test");
    let project = Project::new(&[
        ("key", secret),
        (
            "Dockerfile",
            "FROM tiny\nRUN --mount=type=secret,id=key --mount=type=secret,id=token,env=TOKEN \\\n\
             cp /run/secrets/key /copy && sync && echo sizes $(wc -c </copy) ${#TOKEN} >/result && rm /copy /bin/vi\n",
        ),
    ]);
    let arguments =
        ["bake", "app", "--dockerfile=.", "--secret", "id=key,src=key", "--secret", "id=token,env=T"];
    succeed(host.forkd(&arguments).current_dir(&project.dir).env("T", format!("{secret}!")));
    let child = host.tag("app").fork();
    assert_eq!(child.exec("test ! -e /run/secrets -a ! -e /bin/vi && cat /result"), "sizes 28 29\n");
    let is_stored = |text: &str| {
        let mut grep = host.command("grep");
        grep.args(["-rqaF", "-D", "skip", text]).arg(host.store.join("layers")).status().unwrap().success()
    };
    assert!(is_stored("sizes 28 29") && !is_stored(secret));
}

#[test]
fn a_cache_mount_outlasts_the_build_and_is_not_in_it() {
    let step = "RUN --mount=type=cache,id=forkd-test,target=/c echo x >>/c/log && wc -l </c/log >/count";
    let project = Project::new(&[("Dockerfile", &on_tiny(step))]);
    let count = |options| bake(&project, options).0.fork().exec("test ! -e /c && cat /count");
    let first: u32 = count("").trim().parse().unwrap();
    assert_eq!(count("--no-cache"), format!("{}\n", first + 1));
}

#[test]
fn an_image_gives_its_settings_and_its_command_can_be_left_running() {
    let project = Project::new(&[(
        "Dockerfile",
        r#"FROM oci:layout:base
        RUN echo "$FROM_IMAGE $PWD" >index.html
        HEALTHCHECK --interval=5s CMD wget -qO- 127.0.0.1:8080
        ENTRYPOINT ["sh", "-c"]
        CMD ["sleep 2; exec httpd -f -p 8080"]"#,
    )]);
    let root = busybox_root(project.dir.path());
    project.sh(&format!(
        "umoci init --layout layout; umoci new --image layout:base; umoci insert --rootless --image layout:base {root:?} /
        umoci config --image layout:base --config.env FROM_IMAGE=yes --config.workingdir /www"
    ));
    let (built, _) = bake(&project, "--memory 256M --start-cmd");
    assert_eq!(built.fork().exec("wget -qO- 127.0.0.1:8080"), "yes /www\n");
}

#[test]
fn a_snapshots_warm_interpreter_goes_on_and_sees_the_new_settings() {
    let file = format!("FROM snapshot:{}\nENV MODE=built\nWORKDIR /app\nCOPY mine.py .\n", py().name());
    let project = Project::new(&[("Dockerfile", &file), ("mine.py", "N = 7")]);
    let (built, _) = bake(&project, "--warm 'import mine'");
    assert_eq!(
        built.fork().eval("import os; print(mine.N, os.environ['MODE'], numpy.ones(2).sum())"),
        "7 built 2.0\n"
    );
}

#[test]
fn onbuild_runs_in_the_stage_that_builds_on_it() {
    let stages =
        "AS first\nONBUILD COPY note /\nONBUILD RUN cat /note >>/log\nRUN echo first >/log\nFROM first";
    let file = format!("FROM {} {stages}", tiny().name());
    let project = Project::new(&[("Dockerfile", &file), ("note", "second\n")]);
    assert_eq!(bake(&project, "").0.fork().exec("cat /log"), "first\nsecond\n");
    assert_eq!(bake(&project, "--target first").0.fork().exec("cat /log"), "first\n");
}

#[test]
fn add_fetches_a_url_and_checks_its_digest() {
    let project = Project::new(&[("Dockerfile", &on_tiny("WORKDIR /www\nRUN echo served >page"))]);
    let server = bake(&project, "--start 'httpd -f -p 8080'").0;
    let child = server.fork();
    child.ctl("expose 8080");
    let url = format!("http://{}/page", child.read("ports/8080").trim());
    let digest = project.sh("echo served | sha256sum | cut -c-64");
    let add = |digest: &str| on_tiny(&format!("ADD --checksum=sha256:{} {url} /got/", digest.trim()));

    project.write("Dockerfile", &add(&digest));
    assert_eq!(bake(&project, "").0.fork().exec("cat /got/page; stat -c %a /got/page"), "served\n600\n");
    project.write("Dockerfile", &add(&"0".repeat(64)));
    assert_contains(&project.refuse("forkd bake wrong --dockerfile Dockerfile"), digest.trim());
}
