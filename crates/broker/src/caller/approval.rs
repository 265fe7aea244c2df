//! Calls that an `approve` rule puts to a person.
//!
//! A broker meets such a rule with locks held and files pinned, and an answer takes minutes. So it
//! fails the call, the question is asked, and the call is judged afresh. The answer counts only if
//! the call still has the same target.

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use agentsh_policy::Rule;
use agentsh_policy::files::Ops;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Result;

use crate::caller::{Act, Caller};
use crate::interfaces::record::Subject;

/// Only a call that changes while it waits comes near this.
const MAX_QUESTIONS: usize = 8;

struct ApprovalRequest {
    subject: Subject,
    operation: String,
    target: Vec<u8>,
    invocation: Option<(Vec<Vec<u8>>, u32)>,
    rule: Rule,
}

impl ApprovalRequest {
    /// Whoever may change a file in one way is not asked about each other way that the same call needs.
    fn settles(&self, act: Act<'_>, rule: &Rule, argv: Option<&[Vec<u8>]>) -> bool {
        let is_change = self.subject == Subject::File && self.operation != Ops::OPEN.name();
        (self.subject, &self.target) == (act.subject, &act.target.shown())
            && (self.operation == act.operation || is_change)
            && self.invocation.as_ref().map(|(argv, _)| argv.as_slice()) == argv
            && self.rule.is(rule)
    }
}

/// The questions of one call.
#[derive(Default)]
pub struct CallApprovals {
    asked: usize,
    answered: RefCell<Vec<ApprovalRequest>>,
    open: RefCell<Option<ApprovalRequest>>,
}

impl Caller<'_> {
    /// `rule` as it was answered for this act. `None` if it has yet to be, and the call must fail.
    pub(crate) fn answer(
        &self,
        act: Act<'_>,
        rule: &Rule,
        invocation: Option<(&[Vec<u8>], u32)>,
    ) -> Option<Rule> {
        let CallApprovals { asked, answered, open } = &self.approvals;
        if let Some(found) =
            answered.borrow().iter().find(|it| it.settles(act, rule, invocation.map(|it| it.0)))
        {
            return Some(found.rule.clone());
        }
        if !self.observer().has_approver() {
            return Some(rule.without_approver());
        }
        if act.probe || act.subject == Subject::Signal || *asked == MAX_QUESTIONS {
            return Some(rule.unaskable());
        }
        open.borrow_mut().get_or_insert_with(|| ApprovalRequest {
            subject: act.subject,
            operation: act.operation.to_owned(),
            target: act.target.shown(),
            invocation: invocation.map(|(argv, depth)| (argv.to_vec(), depth)),
            rule: rule.clone(),
        });
        None
    }

    /// For an exec, whose program or arguments may have changed while it waited.
    pub(crate) fn forget_other_answers(&self, act: Act<'_>, invocation: Option<(&[Vec<u8>], u32)>) {
        let holds = |it: &ApprovalRequest| {
            it.subject != act.subject || it.settles(act, &it.rule, invocation.map(|it| it.0))
        };
        self.approvals.answered.borrow_mut().retain(holds);
    }

    /// Whether a person has lifted this command rule for the exec in hand.
    pub(crate) fn has_lifted(&self, rule: &Rule) -> bool {
        self.approvals
            .answered
            .borrow()
            .iter()
            .any(|it| it.subject == Subject::Command && it.rule.is_granted() && it.rule.is(rule))
    }

    /// Asks the question that the call has run into, if any, and returns the caller to judge it again with.
    pub(crate) fn after_asking(mut self) -> Result<Option<Self>> {
        let Some(mut question) = self.approvals.open.take() else { return Ok(None) };
        let act = Act::new(question.subject, &question.operation, &question.target);
        let invocation = question.invocation.as_ref().map(|(argv, depth)| (argv.as_slice(), *depth));
        let record = self.describe(act, &question.rule, invocation);
        self.verify()?;
        self.call.will_block()?;
        question.rule = wait(self.observer().ask(record))?;
        self.approvals.answered.get_mut().push(question);
        self.approvals.asked += 1;
        let mut again = Caller::new(self.session, self.call);
        again.approvals = self.approvals;
        Ok(Some(again))
    }
}

struct EventFdWaker(OwnedFd);

impl Wake for EventFdWaker {
    fn wake(self: Arc<Self>) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }
}

/// It sleeps in a system call, so that the backend can interrupt it as it does any blocked operation.
pub(crate) fn wait<T>(mut asking: std::pin::Pin<Box<dyn Future<Output = T> + Send>>) -> Result<T> {
    let wake_fd = Arc::new(EventFdWaker(eventfd(0, EventfdFlags::CLOEXEC)?));
    let waker = Waker::from(Arc::clone(&wake_fd));
    loop {
        if let Poll::Ready(rule) = asking.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Ok(rule);
        }
        rustix::io::read(&wake_fd.0, &mut [0; 8])?;
    }
}
