//! Words the library's errors with the command's flags.

use tallyvm::Error;

use crate::describe;

/// The whole message.
pub fn with_flags(error: &Error) -> String {
    let message = describe(error);
    if error.is_out_of_memory() {
        return format!("{message} (--memory)");
    }
    message
}
