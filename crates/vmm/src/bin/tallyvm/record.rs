//! `tallyvm record`.

use std::io;

use tallyvm::{Profile, Result, Sampling, Vm};

use crate::args::Record;
use crate::destination::Destination;
use crate::exit_code::FAILED;
use crate::launch::{self, Plan};
use crate::notify::notify;
use crate::overlap::OutputPath;
use crate::streams;
use crate::supervisor::Purpose;

struct Files {
    flame_graph: Destination,
    perf_data: Destination,
    folded: Option<Destination>,
}

/// Returns the exit code.
pub fn run(arguments: &Record) -> Result<u8> {
    let folded = arguments.folded.as_deref();
    let files = Files {
        flame_graph: Destination::new(&arguments.output)?,
        perf_data: Destination::new(&arguments.perf_data)?,
        folded: folded.map(Destination::new).transpose()?,
    };
    let mut sampling = Sampling::new(&arguments.event);
    sampling.frequency = arguments.frequency;
    sampling.period = arguments.period;
    let words = Vec::from_iter(arguments.run.program.iter().map(|it| it.to_string_lossy()));
    let title = format!("{:.100} ({})", words.join(" "), arguments.event);

    let command = launch::command(&arguments.run)?.sample(sampling);
    let command = command.merge_stderr(streams::outputs_are_one_file());
    let may_be_filtered = command.needs_pmu() && arguments.run.pmu_request().filter.is_some();
    let mut plan = Plan::new(command, Purpose::Measurement);
    plan.results = vec![
        OutputPath::new("--output", &arguments.output),
        OutputPath::new("--perf-data", &arguments.perf_data),
    ];
    plan.results
        .extend(folded.map(|path| OutputPath::new("--folded", path)));

    launch::with_program(&arguments.run, plan, move |job| {
        let (code, output) = job.run(io::stdout())?;
        let Some(profile) = output.profile.filter(|profile| profile.samples() > 0) else {
            notify(if may_be_filtered {
                "there are no samples; check that --pmu-allow or --pmu-deny lets the event count"
            } else {
                "the program ended before its first sample; try --period 100000, or another event"
            });
            return Ok(if code == 0 { FAILED } else { code });
        };
        let written = files.write(&job.vm, &profile, &title);
        notify_of_gaps(&profile);
        written.and(Ok(code))
    })
}

impl Files {
    fn write(self, vm: &Vm, profile: &Profile, title: &str) -> Result<()> {
        let summary = format!(
            "wrote {} samples to {} and {}",
            profile.samples(),
            self.flame_graph.path.display(),
            self.perf_data.path.display()
        );
        self.perf_data.write(|file| profile.write_perf_data(file))?;
        let stacks = profile.stacks(vm)?;
        self.flame_graph
            .write(|file| stacks.write_flame_graph(title, file))?;
        if let Some(folded) = self.folded {
            folded.write(|file| stacks.write_folded(file))?;
        }
        notify(summary);
        Ok(())
    }
}

fn notify_of_gaps(profile: &Profile) {
    if let lost @ 1.. = profile.lost() {
        notify(format!(
            "the guest had no room for {lost} more, which are lost; sample less often"
        ));
    }
    if let times @ 1.. = profile.throttles() {
        notify(format!(
            "the guest's kernel throttled the sampling {times} times, so samples are missing and \
             the shares may be wrong; sample less often"
        ));
    }
    if let stacks @ 1.. = profile.cut_stacks() {
        notify(format!(
            "{stacks} stacks were cut at {} frames, and start with [truncated]; allow more with \
             --cmdline sysctl.kernel.perf_event_max_stack=N",
            profile.max_stack()
        ));
    }
    if profile.is_truncated() {
        notify("the profile is truncated: it, or the guest, ran out of room; sample less often");
    }
}
