//! One step: its secrets, guards, retries and action.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use benchyard_agent::mask::Mask;
use benchyard_agent::protocol::{Access, Spec};

use super::command::Shell;
use super::service::Service;
use super::{Applier, Outcome, ansible, package, steps, user};
use crate::lab::{self, Action, Content, Scope, Step, Template, Variant, service_name};
use crate::units::Span;

/// What one step sees: its own secrets, and no other's.
struct Surroundings<'a> {
    scope: Scope,
    shell: Shell<'a>,
}

impl Surroundings<'_> {
    fn render(&self, template: &Template) -> Result<String> {
        Ok(self.scope.render(template)?)
    }

    fn render_some(&self, template: &Option<Template>) -> Result<Option<String>> {
        template.as_ref().map(|template| self.render(template)).transpose()
    }

    fn render_all(&self, templates: &[Template]) -> Result<Vec<String>> {
        templates.iter().map(|template| self.render(template)).collect()
    }

    fn path(&self, template: &Template) -> Result<String> {
        let path = self.render(template)?;
        ensure!(path.starts_with('/'), "`{path}` is not an absolute path");
        Ok(path)
    }

    fn access(&self, access: &lab::Access) -> Result<Access> {
        Ok(Access {
            owner: self.render_some(&access.owner)?,
            group: self.render_some(&access.group)?,
            mode: access.mode,
        })
    }
}

/// Refuses a name that a program would take for an option.
pub fn plain_name(name: String) -> Result<String> {
    ensure!(
        !name.is_empty() && !name.starts_with('-') && !name.contains(char::is_whitespace),
        "`{name}` is not a valid name"
    );
    Ok(name)
}

impl<'a> Applier<'a> {
    /// Rendered without secrets, so it shows none.
    pub(super) fn title(&self, step: &Step) -> String {
        let shown = |template: &Template| self.scope.render(template).unwrap_or_else(|_| template.source.clone());
        let (verb, object) = step.action.words(shown);
        if object.is_empty() {
            return verb.into();
        }
        let short: String = object.trim().chars().take_while(|&c| c != '\n').take(80).collect();
        format!("{verb} {short}{}", if short.len() < object.trim().len() { " ..." } else { "" })
    }

    fn surroundings(&self, step: &Step) -> Result<Surroundings<'a>> {
        let Variant { role, unmerged, .. } = Variant::of(&self.role.name);
        let secret = |name: &String| {
            ensure!(!unmerged, "secret {name} is withheld from unmerged changes; an admin can add `--with-secrets`");
            Ok((name.clone(), self.settings.secret_for(role, name)?))
        };
        let secrets: BTreeMap<_, _> = step.secrets.iter().map(secret).collect::<Result<_>>()?;
        let scope = self.scope.with_secrets(&secrets);
        let render = |template: &Option<Template>| template.as_ref().map(|template| scope.render(template)).transpose();
        let mut spec = Spec {
            user: render(&step.user)?,
            cwd: render(&step.cwd)?,
            timeout: Some(step.timeout),
            mask: secrets.values().cloned().collect(),
            env: secrets,
            ..Spec::default()
        };
        for (name, value) in &step.env {
            spec.env.insert(name.clone(), scope.render(value)?);
        }
        Ok(Surroundings { scope, shell: Shell { guest: self.guest, spec, log: self.progress.clone() } })
    }

    fn applies(&self, step: &Step) -> Result<bool> {
        let Some(condition) = &step.when else { return Ok(true) };
        // A step that doesn't apply needs none of its secrets, unless the condition itself reads one.
        self.scope.holds(condition).or_else(|_| Ok(self.surroundings(step)?.scope.holds(condition)?))
    }

    pub(super) async fn attempts(&self, step: &Step) -> Result<Outcome> {
        if !self.applies(step)? {
            return Ok(Outcome::Skipped);
        }
        let around = self.surroundings(step)?;
        let mut retries = 0..step.retries;
        loop {
            // Commands time out on the guest. This is for a guest that has stopped answering.
            let patience = 3 * step.timeout + Duration::from_secs(30);
            let attempt = tokio::time::timeout(patience, self.attempt(step, &around)).await;
            let error =
                match attempt.unwrap_or_else(|_| Err(anyhow!("the bench did not answer within {}", Span(patience)))) {
                    Ok(outcome) => return Ok(outcome),
                    Err(error) => Mask::text(&around.shell.spec.mask, &format!("{error:#}")),
                };
            let Some(retry) = retries.next().filter(|_| !self.guest.is_closed()) else { return Err(anyhow!(error)) };
            self.progress.log(format_args!("  retrying after: {}", error.lines().next().unwrap_or_default()));
            tokio::time::sleep(Duration::from_millis(500) * 2u32.pow(retry.min(6))).await;
        }
    }

    async fn attempt(&self, step: &Step, around: &Surroundings<'a>) -> Result<Outcome> {
        let shell = &around.shell;
        if let Some(path) = around.render_some(&step.creates)? {
            let exists = match path.starts_with('/') {
                true => self.guest.exists(&path).await?,
                false => shell.run("test -e \"$1\"", &[&path]).await?.passed(),
            };
            if exists {
                return Ok(Outcome::Unchanged);
            }
        }
        for (guard, wanted) in [(&step.only_if, true), (&step.unless, false)] {
            if let Some(command) = around.render_some(guard)?
                && shell.holds(&command).await? != wanted
            {
                return Ok(Outcome::Unchanged);
            }
        }
        match &step.action {
            Action::Package(names) => {
                package::install(&shell.as_root(), around.render_all(names)?, &self.refreshed).await
            }
            Action::User { name, home, shell: login, groups } => {
                let wanted = user::Account {
                    name: around.render(name)?,
                    home: around.render_some(home)?,
                    shell: around.render_some(login)?,
                    groups: around.render_all(groups)?,
                };
                wanted.ensure(&shell.as_root()).await
            }
            Action::Directory { path, access } => {
                Ok(Outcome::changed_if(self.guest.put_directory(&around.path(path)?, around.access(access)?).await?))
            }
            Action::File { path, content, access } => {
                let content = match content {
                    Content::Verbatim(bytes, _) => bytes.clone(),
                    Content::Rendered(template) => around.render(template)?.into(),
                };
                Ok(Outcome::changed_if(
                    self.guest.put_file(&around.path(path)?, &content, around.access(access)?).await?,
                ))
            }
            Action::Service { name, command, .. } => {
                self.service(around, around.render(name)?, around.render_some(command)?)?.ensure().await
            }
            Action::Run(command) => shell.succeed(&around.render(command)?, &[]).await.map(|_| Outcome::Changed),
            Action::Restart(name) => self.restart(step, &around.render(name)?).await,
            Action::Ansible(playbook) => {
                let variables = playbook.variables(self.role, &around.scope)?;
                let groups = around.render_all(&playbook.groups)?;
                ansible::Run { shell: shell.clone(), playbook, variables, groups }.apply(&self.refreshed).await
            }
            // The connection won't outlive it, so `build` leaves it to its caller.
            Action::Reboot => Ok(Outcome::Changed),
        }
    }

    fn service(&self, around: &Surroundings<'a>, name: String, command: Option<String>) -> Result<Service<'a>> {
        Ok(Service { name: plain_name(name)?, command, systemd: self.systemd, shell: around.shell.clone() })
    }

    /// The service that a step declares, if it applies to this bench.
    pub(super) fn service_of(&self, step: &Step) -> Result<Option<Service<'a>>> {
        let Action::Service { name, command, .. } = &step.action else { return Ok(None) };
        if !self.applies(step)? {
            return Ok(None);
        }
        let around = self.surroundings(step)?;
        self.service(&around, around.render(name)?, around.render_some(command)?).map(Some)
    }

    /// Restarts a service as its own step declares it, or else as the init system knows it.
    pub(super) async fn restart(&self, asking: &Step, name: &str) -> Result<Outcome> {
        let declares = |step: &&Step| matches!(&step.action, Action::Service { name: own, .. } if self.scope.render(own).is_ok_and(|own| service_name(&own) == service_name(name)));
        for step in steps(self.role).rev().filter(declares) {
            if let Some(service) = self.service_of(step)? {
                return service.restart().await;
            }
        }
        let shell = Shell { log: self.progress.clone(), ..Shell::plain(self.guest, Some(asking.timeout)) };
        Service { name: plain_name(name.into())?, command: None, systemd: self.systemd, shell }.restart().await
    }
}
