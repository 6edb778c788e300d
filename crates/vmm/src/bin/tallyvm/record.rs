//! `tallyvm record`.

use std::io;

use tallyvm::{Profile, Result, Sampling, Vm};

use crate::args::Record;
use crate::destination::Destination;
use crate::{FAILED, launch, notify};

struct Files {
    flame_graph: Destination,
    perf_data: Destination,
    folded: Option<Destination>,
}

/// Returns the exit code.
pub fn run(arguments: &Record) -> Result<u8> {
    let files = Files {
        flame_graph: Destination::new(&arguments.output)?,
        perf_data: Destination::new(&arguments.perf_data)?,
        folded: arguments
            .folded
            .as_deref()
            .map(Destination::new)
            .transpose()?,
    };
    let mut sampling = Sampling::new(&arguments.event);
    (sampling.frequency, sampling.period) = (arguments.frequency, arguments.period);
    let words = Vec::from_iter(arguments.run.program.iter().map(|it| it.to_string_lossy()));
    let title = format!("{:.100} ({})", words.join(" "), arguments.event);

    let command = launch::command(&arguments.run)?.sample(sampling);
    let command = command.merge_stderr(launch::outputs_are_one_file());
    launch::with_program(&arguments.run, command, true, move |vm, command| {
        let (code, output) = launch::pass_through(vm, command, io::stdout())?;
        match output.profile.filter(|profile| profile.samples() > 0) {
            Some(profile) => files.write(vm, &profile, &title).and(Ok(code)),
            None => {
                notify("the program ended before its first sample; try --period 10000");
                Ok(if code == 0 { FAILED } else { code })
            }
        }
    })
}

impl Files {
    fn write(&self, vm: &Vm, profile: &Profile, title: &str) -> Result<()> {
        self.perf_data.write(|file| profile.write_perf_data(file))?;
        let stacks = profile.stacks(vm)?;
        (self.flame_graph).write(|file| stacks.write_flame_graph(title, file))?;
        (self.folded.iter()).try_for_each(|it| it.write(|file| stacks.write_folded(file)))?;

        let [graph, data] = [&self.flame_graph, &self.perf_data].map(|it| it.0.display());
        notify(format!(
            "wrote {} samples to {graph} and {data}",
            profile.samples()
        ));
        if let lost @ 1.. = profile.lost() {
            notify(format!(
                "the guest had no room for {lost} more; sample less often"
            ));
        }
        if profile.is_truncated() {
            notify("the profile reached its limit before the program ended; sample less often");
        }
        Ok(())
    }
}
